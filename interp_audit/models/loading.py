"""Load a transformers model, its configs and its tokenizer, or copy a model that is in memory."""

import copy
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from interp_audit.errors import InputError
from interp_audit.formatting import format_count, summarize_error
from interp_audit.models.albert_tokenizer import is_albert_tokenizer, load_albert_tokenizer
from interp_audit.models.architectures import Architecture
from interp_audit.models.devices import DeviceConfig, get_free_memory
from interp_audit.models.resolution import Checkpoint

_VOCABULARY_PATTERNS = ["tokenizer.json", "vocab.json", "*.model"]
_EMPTY_BPE_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_BLOCK_WEIGHT_KEY = re.compile(r"\b(layers|h)\.\d+\..*\.weight$")


def load_config(checkpoint: Checkpoint) -> Any:
    from transformers import AutoConfig

    with wrap_load_errors(checkpoint.name):
        return AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)


def load_generation_config(checkpoint: Checkpoint) -> Any:
    """Load `generation_config.json`, or return None if `checkpoint` has none."""
    from transformers import GenerationConfig

    if not (checkpoint.directory / "generation_config.json").is_file():
        return None
    with wrap_load_errors(checkpoint.name):
        return GenerationConfig.from_pretrained(checkpoint.directory)


def create_meta_model(config: Any, name: str) -> Any:
    """Build the model of `config` on the meta device: with shapes, but no weights."""
    from transformers import AutoModelForCausalLM

    with wrap_load_errors(name), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False
        )


def validate_checkpoint_fits(checkpoint: Checkpoint, device_config: DeviceConfig) -> None:
    """Check the free memory from the config alone, so that an oversized model is not downloaded."""
    config = load_config(checkpoint)
    copy_count = _count_bridge_copies(checkpoint.architecture, config)
    parameter_count = create_meta_model(config, checkpoint.name).num_parameters()
    device_config.validate_model_fits(checkpoint.name, parameter_count + copy_count)


def load_model(checkpoint: Checkpoint, device_config: DeviceConfig) -> Any:
    """Load a causal language model with eager attention. Reject incomplete or offloaded weights."""
    from transformers import AutoModelForCausalLM

    max_memory = _get_max_memory(checkpoint.architecture, device_config)
    with wrap_load_errors(checkpoint.name):
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            checkpoint.directory,
            dtype=device_config.dtype,
            device_map=device_config.device_map or device_config.devices[0],
            max_memory=max_memory,
            attn_implementation="eager",
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that `loading_info` lists them
            output_loading_info=True,
        )
    validate_state_dict_keys(
        checkpoint.name,
        missing=loading_info["missing_keys"],
        mismatched=[key for key, *_ in loading_info["mismatched_keys"]],
        unexpected=loading_info["unexpected_keys"],
    )
    validate_not_offloaded(checkpoint.name, model)
    return model


def _get_max_memory(
    architecture: Architecture, device_config: DeviceConfig
) -> dict[int, int] | None:
    """Return the bytes per GPU index that an automatic device map may use, or None without one.

    Listing only GPUs keeps layers off the CPU and the disk.
    """
    if not isinstance(device_config.device_map, str):
        return None
    # The bridge's QKV copies are less than a quarter of the weights.
    fraction = 0.75 if architecture.copies_qkv else 0.95
    return {gpu.index: int(get_free_memory(gpu) * fraction) for gpu in device_config.devices}


def load_tokenizer(directory: Path, name: str) -> Any:
    """Load the tokenizer in `directory`, so that it splits text as its files specify."""
    from transformers import AutoTokenizer

    # Without a vocabulary file, transformers silently builds an empty tokenizer.
    if not any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS):
        raise InputError(f"{name} has no tokenizer. Save one in the checkpoint directory.")
    with wrap_load_errors(f"the tokenizer of {name}"):
        if is_albert_tokenizer(directory):
            return load_albert_tokenizer(directory)
        if _has_only_sentencepiece_model(directory):
            from interp_audit.models.sentencepiece_tokenizer import load_sentencepiece_tokenizer

            return load_sentencepiece_tokenizer(directory)
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        if (path := directory / "tokenizer.json").is_file():
            _restore_preprocessing(tokenizer.backend_tokenizer, path)
        return tokenizer


def _restore_preprocessing(backend: Any, path: Path) -> None:
    """Set the normalizer and pre-tokenizer of `backend` to those in `path`, a `tokenizer.json`.

    transformers 5 substitutes those of the tokenizer class, which drops SmolLM2's digit splitting.
    The model was trained with those of the file.
    """
    from tokenizers import Tokenizer

    # The vocabulary is omitted because it is slow to build.
    definition = json.loads(path.read_bytes()) | {"added_tokens": [], "model": _EMPTY_BPE_MODEL}
    file_backend = Tokenizer.from_str(json.dumps(definition))
    backend.normalizer = file_backend.normalizer
    backend.pre_tokenizer = file_backend.pre_tokenizer


def _has_only_sentencepiece_model(directory: Path) -> bool:
    """Return whether `directory` has a SentencePiece `tokenizer.model` and no `tokenizer.json`."""
    path = directory / "tokenizer.model"
    if not path.is_file() or (directory / "tokenizer.json").is_file():
        return False
    # The protobuf tag of `pieces`. Llama 3 uses this file name for a tiktoken text file.
    return path.read_bytes().startswith(b"\x0a")


def copy_model_sharing_weights(
    model: Any, architecture: Architecture, name: str, device_config: DeviceConfig
) -> Any:
    """Copy the module tree of `model`, so that the bridge can rewrite it and `model` stays usable.

    Weights are shared unless they must be cast or moved. If the bridge copies the QKV weights, all
    are copied: an update of `model` would otherwise reach only some of them. A model that is
    sharded across several devices stays sharded.
    """
    target_device = device_config.devices[0] if len(device_config.devices) == 1 else None
    copy_count = sum(
        parameter.numel()
        for parameter in model.parameters()
        if architecture.copies_qkv
        or parameter.dtype != device_config.dtype
        or parameter.device not in device_config.devices
    )
    copy_count += _count_bridge_copies(architecture, model.config)
    device_config.validate_model_fits(name, copy_count)
    deepcopy_memo = {
        id(parameter): torch.nn.Parameter(
            parameter.detach().to(target_device, device_config.dtype, copy=architecture.copies_qkv),
            requires_grad=False,
        )
        for parameter in model.parameters()
    }
    model_copy = copy.deepcopy(model, deepcopy_memo)
    _materialize_parametrizations(model_copy, model)
    if target_device and any(parameter.device != target_device for parameter in model.parameters()):
        from accelerate.hooks import remove_hook_from_submodules

        remove_hook_from_submodules(model_copy)
        model_copy.to(target_device)
    model_copy.set_attn_implementation("eager")
    return model_copy


def _materialize_parametrizations(model_copy: Any, model: Any) -> None:
    """Replace each parametrization in `model_copy` by a parameter with its value in `model`.

    `remove_parametrizations` would break `model`, which shares the parametrized classes.
    """
    for path, source in model.named_modules():
        if parametrize.is_parametrized(source):
            module = model_copy.get_submodule(path)
            template = next(module.parameters())
            module.__class__ = parametrize.type_before_parametrizations(source)
            for key in module._modules.pop("parametrizations"):
                value = getattr(source, key).detach().to(template)
                module.register_parameter(key, torch.nn.Parameter(value, requires_grad=False))


def _count_bridge_copies(architecture: Architecture, config: Any) -> int:
    """Return the number of parameters that the bridge duplicates when it splits QKV."""
    return 3 * config.hidden_size**2 * config.num_hidden_layers if architecture.copies_qkv else 0


def validate_state_dict_keys(
    name: str, missing: Collection[str], mismatched: Collection[str], unexpected: Collection[str]
) -> None:
    """Reject a checkpoint with missing keys, mismatched shapes or unexpected block weights.

    transformers would initialize weights randomly, or drop layers, and only log a warning.
    """
    keys_by_problem = {
        "missing key": missing,
        "shape-mismatched key": mismatched,
        # Old checkpoints also store attention masks and rotary tables, which are not weights.
        "unexpected key": [key for key in unexpected if _BLOCK_WEIGHT_KEY.search(key)],
    }
    for problem, keys in keys_by_problem.items():
        if keys:
            raise InputError(
                f"{name} does not match its config.json: {format_count(len(keys), problem)} in "
                f"the checkpoint, such as {min(keys)}. Check that it is a complete causal "
                "language model."
            )


def validate_not_offloaded(name: str, model: Any) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(
            f"Part of {name} is offloaded, which is not supported. "
            'Use `dtype="bfloat16"`, more GPUs, or `device="cpu"`.'
        )


@contextmanager
def wrap_load_errors(description: str) -> Iterator[None]:
    """Silence transformers, and reraise errors as `InputError("Could not load <description>")`."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # each file format has its own exception types
        raise InputError(f"Could not load {description}: {summarize_error(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
