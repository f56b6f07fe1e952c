"""A controller: sparse log-gates s on a frozen model's residual stream, acting as h' = exp(s)·h."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor

from interp_audit.controllers.model_signature import ModelSignature
from interp_audit.controllers.serialization import (
    ControllerFields,
    ControllerProvenance,
    read_controller_file,
    serialize_controller,
)
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.formatting import escape_nonprintable
from interp_audit.hooks.interventions import Scale, Site
from interp_audit.outputs.controllers import ControllerFile
from interp_audit.outputs.inputs import NO_INPUTS, InputFiles
from interp_audit.outputs.reservation import reserve_output

if TYPE_CHECKING:
    from interp_audit.hooks.model import HookedTransformer

_SITE_KINDS = {"layer_output": "resid", "layer_input": "resid_pre"}  # by `hook_site`
_MAX_RAW = 10.0  # its tanh is 1 in float32; a file may contain only finite values


@dataclass(frozen=True, eq=False, repr=False)
class Controller:
    """Sparse log-gates s, each of which multiplies one residual stream channel by exp(s).

    Get one from `Controller.load`, or as `.controller` of the result of `fit` or `compose`.
    `len(controller)` is the number of gates.

    Attributes:
        signature: The shape and identity of the model that it was fitted on.
        flat_indices: The location of each gate as layer · hidden_size + channel, shape [gate].
        raw: The float32 parameters as in the file, shape [gate]: s = max_log_gate · tanh(raw).
        max_log_gate: The bound on |s|.
        provenance: The fit settings or the composed controllers, and hashes of the rows used.
        name: The label in reports and messages.
        path: The file that it was read from or written to, if any.
        inputs: The input files of the job that created it, which `save` does not overwrite.
    """

    signature: ModelSignature
    flat_indices: Tensor
    raw: Tensor
    max_log_gate: float
    provenance: ControllerProvenance = field(default_factory=ControllerProvenance)
    name: str = "controller"
    path: Path | None = None
    inputs: InputFiles = NO_INPUTS

    @classmethod
    def from_log_gates(
        cls, signature: ModelSignature, flat_indices: Tensor, log_gates: Tensor, max_log_gate: float
    ) -> Controller:
        """Create a controller from log-gates, clipping them to ±`max_log_gate`.

        Args:
            signature: The model that the gates are for.
            flat_indices: The location of each gate as layer · hidden_size + channel, shape [gate].
            log_gates: The value of each gate, shape [gate].
            max_log_gate: The bound on the absolute value of a log-gate.

        Returns:
            The controller, with its tensors on the CPU.
        """
        raw = (log_gates.double().cpu() / max_log_gate).clamp(-1, 1).atanh()
        raw = raw.clamp(-_MAX_RAW, _MAX_RAW).float()
        return cls(signature, flat_indices.cpu(), raw, max_log_gate)

    @classmethod
    def load(cls, path: StrPath) -> Controller:
        """Read a controller file written by interp-audit or ntkmirror. No code in it is executed.

        Args:
            path: The file, such as "A.pt".

        Returns:
            The controller, with `path` as its name.
        """
        expanded_path = Path(path).expanduser()
        fields = read_controller_file(expanded_path)
        return cls(*fields, name=os.fspath(path), path=expanded_path.absolute())

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        fields = ControllerFields(
            self.signature, self.flat_indices, self.raw, self.max_log_gate, self.provenance
        )
        return serialize_controller(fields)

    def save(self, out: StrPath, force: bool = False) -> Path:
        """Write the controller to a file, in ntkmirror's format.

        Args:
            out: The file to write.
            force: Whether to overwrite an existing file.

        Returns:
            The path of the file.
        """
        with reserve_output(out, force, ControllerFile(), self.inputs) as output:
            output.write_files({output.path.name: self.to_bytes()})
        return output.path

    def __len__(self) -> int:
        return len(self.flat_indices)

    @property
    def layers(self) -> Tensor:
        """The layer index of each gate, shape [gate]."""
        return self.flat_indices // self.signature.hidden_size

    @property
    def channels(self) -> Tensor:
        """The channel index of each gate, shape [gate]."""
        return self.flat_indices % self.signature.hidden_size

    @property
    def log_gates(self) -> Tensor:
        """The value s of each gate in float64, shape [gate]."""
        return self.max_log_gate * self.raw.double().tanh()

    def dense(self) -> Tensor:
        """Scatter the log-gates into a matrix.

        Returns:
            A float64 tensor of shape [layer, channel], with 0 where there is no gate.
        """
        shape = self.signature.n_layers, self.signature.hidden_size
        return torch.zeros(shape, dtype=torch.float64).put_(self.flat_indices, self.log_gates)

    @property
    def fingerprint(self) -> str:
        """A hash of the hook site and the dense log-gates, which determine the effect."""
        gate_bytes = (self.dense().float() + 0).numpy().tobytes()  # adding 0 converts −0 to 0
        return xxhash.xxh3_64_hexdigest(self.signature.hook_site.encode() + gate_bytes)

    def select_gates(self, selection: Tensor) -> Controller:
        """Return a copy with a subset of the gates.

        Args:
            selection: The indices of the gates to keep, or a Boolean mask of shape [gate].
        """
        return replace(self, flat_indices=self.flat_indices[selection], raw=self.raw[selection])

    def validate_model(self, model: HookedTransformer, allow_mismatch: bool = False) -> list[str]:
        """Raise `InputError` unless the controller was fitted on `model`.

        Args:
            model: The model to check.
            allow_mismatch: Whether to accept a model with the same shape but different weights.

        Returns:
            A note if the weights differ or cannot be compared; otherwise an empty list.
        """
        return self.signature.validate_compatible(
            ModelSignature.from_model(model), (self.name, model.name), allow_mismatch
        )

    def create_scales(self, model: HookedTransformer) -> list[Scale]:
        """Return one `Scale` intervention per gated layer.

        Args:
            model: The model whose layers determine the devices. It is not validated.
        """
        kind = _SITE_KINDS[self.signature.hook_site]
        label = f"{self.name} ({self.fingerprint})"
        dense = self.dense()
        return [
            Scale(Site(kind, layer), dense[layer].to(model.network.get_layer_device(layer)), label)
            for layer in self.layers.unique().tolist()
        ]

    @contextmanager
    def attached(
        self, model: HookedTransformer, allow_mismatch: bool = False
    ) -> Iterator[list[str]]:
        """Apply the gates in every forward pass of `model` inside a `with` block.

        Args:
            model: The model that the controller was fitted on.
            allow_mismatch: Whether to accept a model with the same shape but different weights.

        Yields:
            A note if the weights differ or cannot be compared; otherwise an empty list.
        """
        from interp_audit.hooks.model import HookedTransformer  # slow, and `compose` needs no model

        if not isinstance(model, HookedTransformer):
            raise InputError(
                "A controller attaches to a model from HookedTransformer.from_pretrained, got "
                f"{type(model).__name__}."
            )
        notes = self.validate_model(model, allow_mismatch)
        attached_controllers = get_attached_controllers(model)
        if any(other.fingerprint == self.fingerprint for other in attached_controllers):
            raise InputError(
                f"{self.name} is already attached to {model.name}, and would be applied twice. "
                "Exit the `with` block first, or call detach() in the REPL."
            )
        with model.attached(*self.create_scales(model)):
            attached_controllers.append(self)
            try:
                yield notes
            finally:
                attached_controllers.remove(self)

    def __repr__(self) -> str:
        model_label = self.signature.model_name or self.signature.format_shape()
        return (
            f"Controller({self.name!r}: {len(self):,} gates within ±{self.max_log_gate:g}, for "
            f"{escape_nonprintable(model_label)})"
        )


_ATTACHED_CONTROLLERS: WeakKeyDictionary[HookedTransformer, list[Controller]] = WeakKeyDictionary()


def get_attached_controllers(model: HookedTransformer) -> list[Controller]:
    """Return the list, not a copy, of the controllers that are attached to `model`."""
    return _ATTACHED_CONTROLLERS.setdefault(model, [])
