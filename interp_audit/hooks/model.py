"""`HookedTransformer`: a transformers model with hook points and unprocessed weights."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks import inspection, modifications
from interp_audit.hooks.compatibility import is_tracing
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.forward_mixin import ForwardMixin
from interp_audit.hooks.module_source import attach_source, read_origin
from interp_audit.hooks.user_hooks import Selector
from interp_audit.hooks.verification import wrap_and_verify
from interp_audit.models import loading
from interp_audit.models.architectures import Architecture, get_architecture
from interp_audit.models.devices import DeviceConfig, DeviceMap, format_dtype
from interp_audit.models.export.model_directory import ModelDirectory
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.resolution import Checkpoint, resolve_checkpoint
from interp_audit.models.weight_signature import WeightSignature, compute_weight_signature
from interp_audit.outputs.inputs import NO_INPUTS, InputFiles
from interp_audit.outputs.reservation import reserve_output
from interp_audit.progress import show_progress
from interp_audit.records import ModelInfo
from interp_audit.tables import Table

# Attributes that are delegated to the bridge. Inside `trace`, the components come from nnsight.
_BRIDGE_COMPONENTS = ("blocks", "embed", "pos_embed", "ln_final", "unembed", "hook_dict", "cfg")
_BRIDGE_ATTRIBUTES = (*_BRIDGE_COMPONENTS, "parameters", "named_parameters", "OV", "QK")
_BRIDGE_PREFIXES = ("W_", "b_", "set_use_")


def is_bridge_attribute(name: str) -> bool:
    """Whether a `HookedTransformer` delegates the attribute `name` to its bridge."""
    return name in _BRIDGE_ATTRIBUTES or name.startswith(_BRIDGE_PREFIXES)


def create_model_type_error(model: object) -> InputError:
    """Return the error for a model argument of an unsupported type."""
    return InputError(
        f"A model must be a name, a directory or a module, got {type(model).__name__}."
    )


class HookedTransformer(ForwardMixin):
    """A language model with TransformerLens hook points. Create one with `from_pretrained`.

    Its weights are those of the checkpoint, with no folding or centering. Each text gets exactly
    one start token.

    Attributes:
        name: The model's name in results and messages.
        tokenizer: The transformers tokenizer, or None.
        bridge: The TransformerLens bridge, which also provides `cfg`, `blocks`, `embed`,
            `ln_final`, `unembed`, `parameters` and the `W_*` weights.
        network: The view of the bridge that an `Engine` takes.
        engine: The `Engine` for batched runs with interventions.
        directory: The checkpoint directory that it was loaded from, or None.
    """

    directory: Path | None = None
    _origin: LazyCheckpoint | None = None  # its source files and the tensors that it does not run

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        architecture: Architecture,
        name: str,
        checkpoint: Checkpoint | None,
    ) -> None:
        """Wrap the transformers `model` in place. It cannot be used separately afterwards."""
        self._matrices = [weight for weight in model.parameters() if weight.ndim == 2]
        self._origin = read_origin(checkpoint, model, tokenizer) if checkpoint else None
        self.name = name
        self.tokenizer = tokenizer
        self.network, self._rounding_kl = wrap_and_verify(model, architecture, name)
        self.bridge = self.network.bridge
        self.engine = Engine(self.network)
        self._source = checkpoint.source if checkpoint else "in-memory"
        self.directory = checkpoint.directory.resolve() if checkpoint else None
        self._revision = checkpoint.revision if checkpoint else None
        self._envoy = None
        # Activation caches call this method on the bridge, which has no tokenizer.
        self.bridge.to_single_token = self.to_single_token

    @classmethod
    def from_pretrained(
        cls,
        model: StrPath | Checkpoint | torch.nn.Module,
        *,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: DeviceMap | None = None,
    ) -> HookedTransformer:
        """Load a model, and verify that its predictions equal those of transformers.

        Args:
            model: A short name or Hub id (either with an optional `@revision`), a checkpoint
                directory, or a transformers model in memory, which is not modified.
            tokenizer: A transformers tokenizer. The default is the checkpoint's.
            device: The device to load onto. By default, a model in memory stays on its device.
            dtype: The dtype of the weights. The default is float32, whatever the model stores.
            device_map: A transformers device map, such as "auto". Not for a model in memory.

        Returns:
            The hooked model.
        """
        device_config = DeviceConfig.from_options(device, dtype, device_map)
        if isinstance(model, torch.nn.Module):
            if device_map is not None:
                raise InputError("`device_map` requires a name or directory, not a loaded model.")
            return cls._from_module(model, tokenizer, device_config, keep_devices=device is None)
        if not isinstance(model, str | os.PathLike | Checkpoint):
            raise create_model_type_error(model)
        checkpoint = model if isinstance(model, Checkpoint) else resolve_checkpoint(model)
        with show_progress(f"Checking {checkpoint.name}"):
            loading.validate_checkpoint_fits(checkpoint, device_config)
            if tokenizer is None:
                tokenizer = loading.load_tokenizer(checkpoint.directory, checkpoint.name)
        checkpoint.fetch_weights()
        with show_progress(f"Loading {checkpoint.name}"):
            module = loading.load_model(checkpoint, device_config)
            return cls(module, tokenizer, checkpoint.architecture, checkpoint.name, checkpoint)

    @classmethod
    def from_lazy_checkpoint(cls, model: LazyCheckpoint) -> HookedTransformer:
        """Build and wrap the model that a `LazyCheckpoint` describes."""
        assert model.architecture
        hooked = cls(model.build_model(), model.tokenizer, model.architecture, model.name, None)
        hooked._origin = replace(model, tensor_loaders={}).materialize()
        return hooked

    @classmethod
    def _from_module(
        cls, model: Any, tokenizer: Any, device_config: DeviceConfig, keep_devices: bool
    ) -> HookedTransformer:
        """Validate a transformers model in memory, and wrap a copy that shares its weights."""
        class_name = type(model).__name__
        if not hasattr(model, "get_output_embeddings"):
            raise InputError(f"{class_name} is not a transformers model.")
        path = model.config.name_or_path
        name = path or class_name
        architecture = get_architecture(model.config.to_dict(), name)
        if class_name != architecture.class_name:
            raise InputError(
                f"{class_name} is not transformers' {architecture.class_name}. Load it with that "
                "class."
            )
        if tokenizer is None and path:
            with suppress(InputError):  # token ids work without a tokenizer
                tokenizer = loading.load_tokenizer(resolve_checkpoint(path).directory, name)
        devices = {weight.device for weight in model.parameters() if not weight.is_meta}
        if keep_devices and devices:
            device_config = DeviceConfig.from_options(
                None, device_config.dtype, {str(device): str(device) for device in devices}
            )
        modifications.validate_shareable(model, name)
        modifications.validate_modules(model, name)
        module = loading.copy_model_sharing_weights(model, architecture, name, device_config)
        return cls(module, tokenizer, architecture, name, checkpoint=None)

    @property
    def info(self) -> ModelInfo:
        """The description of this model that results record."""
        return ModelInfo(
            source=self._source,
            revision=self._revision,
            family=self.network.architecture.name,
            parameters=self.network.parameter_count,
            layers=self.cfg.n_layers,
            dtype=format_dtype(self.network.embedding.dtype),
            device=",".join(map(str, self.network.devices)),
            attached=self._describe_attachments(),
            rounding_kl=self._rounding_kl,
        )

    def compute_weight_signature(self) -> WeightSignature:
        """Sample each weight matrix, so that a controller can identify its model."""
        return compute_weight_signature(self._matrices)

    def to_lazy_checkpoint(self) -> LazyCheckpoint:
        """Return the current weights under their checkpoint keys, ignoring attached hooks."""
        network = self.network
        module = self.bridge.original_model
        weights = modifications.extract_weights(network)
        state_dict = network.architecture.weight_mapping.to_state_dict(weights, network.cfg.n_heads)
        checkpoint = LazyCheckpoint.from_state_dict(
            self.name, module.config, self.tokenizer, module.generation_config, state_dict
        )
        return attach_source(checkpoint, module, self._origin)

    def save(self, out: StrPath, force: bool = False) -> Path:
        """Write a Hugging Face checkpoint directory, from which transformers gives equal logits.

        Args:
            out: The output directory.
            force: Whether to replace an existing output.

        Returns:
            The path of the directory.
        """
        if attachments := self._describe_attachments():
            raise InputError(
                f"{attachments[0]} is attached to {self.name}, and a checkpoint holds only "
                "weights. Remove it first."
            )
        sidecar_files = self._get_sidecar_files()
        output_kind = ModelDirectory(has_card=bool(sidecar_files))
        with reserve_output(out, force, output_kind, self._get_input_files()) as output:
            self.to_lazy_checkpoint().save(output, sidecar_files)
        return output.path

    def _get_input_files(self) -> InputFiles:
        """Return the files that `save` must not replace. They exclude this model's files."""
        return NO_INPUTS

    def _describe_attachments(self) -> list[str]:
        return inspection.describe_attachments(self.network)

    def _get_sidecar_files(self) -> dict[str, str]:
        """Return the text of each additional file that `save` writes, by file name."""
        return {}

    def __repr__(self) -> str:
        info = self.info
        return (
            f"HookedTransformer({self.name!r}: {info.family}, {info.parameters:,} parameters, "
            f"{info.layers} layers, {self.cfg.n_heads} heads, {info.dtype} on {info.device})"
        )

    def __getattr__(self, name: str) -> Any:
        envoy = self.__dict__.get("_envoy")
        is_traceable = name in (*_BRIDGE_COMPONENTS, "input", "output")
        if is_traceable and envoy is not None and is_tracing(envoy):
            return getattr(envoy, name)
        if is_bridge_attribute(name):
            return getattr(self.bridge, name)
        raise AttributeError(f"HookedTransformer has no {name!r}; see its TransformerLens .bridge")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_BRIDGE_COMPONENTS]

    def hook_points(self, pattern: Selector = "*") -> Table:
        """List hook points in execution order.

        Args:
            pattern: A name, a glob pattern such as `blocks.3.*`, or a predicate on names.

        Returns:
            A table of each hook point's name, activation shape and attached hooks.
        """
        return inspection.tabulate_hook_points(self.network, pattern)

    def attachments(self) -> Table:
        """List the attached hooks, `Scale` interventions and controllers.

        Returns:
            A table of hook point names and labels.
        """
        return inspection.tabulate_attachments(self.network)

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Tensor:
        """Look up the unembedding directions of tokens.

        Args:
            tokens: A token's text, a token id, or a tensor of token ids.

        Returns:
            The columns of `W_U` for `tokens`, as [..., d_model].
        """
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        return self.bridge.tokens_to_residual_directions(ids)

    def logit_lens(self, text: str, position: int = -1, top: int = 5) -> Table:
        """Apply the final norm and the unembedding to the residual stream after each block.

        Args:
            text: The prompt.
            position: The token position to read. Negative values count from the end.
            top: The number of next tokens to list.

        Returns:
            A table of each layer's entropy and most probable next tokens.
        """
        return inspection.compute_logit_lens(self.engine, self.tokens, text, position, top)
