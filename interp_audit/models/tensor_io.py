"""Read a checkpoint's tensors one at a time, and write tensors as safetensors shards."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from interp_audit.formatting import summarize_error
from interp_audit.models.weight_mapping import StateDict

# LLaMA-Factory stores a value head in a separate file. The keys of its tensors get this prefix.
VALUE_HEAD_PREFIX = "value_head/"
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")


def create_tensor_loaders(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a loader for each key of a `.safetensors` or `.bin` file.

    Each call maps the file again, so that its pages are released when the tensor is.
    """
    if path.suffix == ".bin":
        return {key: partial(_load_pickled_tensor, path, key) for key in _load_pickle(path)}
    with safe_open(path, "pt") as file:
        keys = file.keys()
    return {key: partial(_load_safetensors_tensor, path, key) for key in keys}


def open_value_head(directory: Path) -> dict[str, Callable[[], Tensor]]:
    """Return loaders of the value head file in `directory`, if it has one."""
    for path in (directory / name for name in VALUE_HEAD_FILES):
        if path.is_file():
            loaders = create_tensor_loaders(path)
            return {VALUE_HEAD_PREFIX + key: load for key, load in loaders.items()}
    return {}


def write_value_head(directory: Path, tensors: StateDict) -> None:
    """Write `tensors`, named as `open_value_head` names them, unless there are none."""
    state_dict = {
        key.removeprefix(VALUE_HEAD_PREFIX): tensor.contiguous().cpu()
        for key, tensor in tensors.items()
    }
    if state_dict:
        (directory / VALUE_HEAD_FILES[0]).write_bytes(save(state_dict, {"format": "pt"}))


def _load_pickle(path: Path) -> StateDict:
    """Load a `torch.save` file without running code, memory-mapped if it has the zip format."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _load_pickled_tensor(path: Path, key: str) -> Tensor:
    return _load_pickle(path)[key]


def _load_safetensors_tensor(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


@contextmanager
def convert_to_os_error() -> Iterator[None]:
    """Reraise any error as `OSError`. Rust libraries report a full disk with other types."""
    try:
        yield
    except Exception as error:
        raise OSError(summarize_error(error)) from error


def write_shards(
    directory: Path, tensors: Iterable[tuple[str, Tensor]], max_shard_bytes: int
) -> torch.dtype:
    """Write `(key, tensor)` pairs as safetensors files, and return the dtype of the matrices.

    A shard is written and released as soon as it reaches `max_shard_bytes`.
    """
    keys_by_path: dict[Path, list[str]] = {}
    shard: StateDict = {}
    total_bytes = 0
    dtype = torch.float32

    def flush_shard() -> None:
        path = directory / f"{len(keys_by_path)}.part"  # the final name needs the shard count
        with convert_to_os_error():
            save_file(shard, path, {"format": "pt"})
        keys_by_path[path] = list(shard)
        shard.clear()

    for key, tensor in tensors:
        shard[key] = tensor.contiguous().cpu()
        total_bytes += tensor.nbytes
        if tensor.is_floating_point() and tensor.ndim > 1:
            dtype = tensor.dtype
        del tensor  # release it before the next one is loaded
        if sum(value.nbytes for value in shard.values()) >= max_shard_bytes:
            flush_shard()
    if shard:
        flush_shard()
    _finalize_shards(directory, keys_by_path, total_bytes)
    return dtype


def _finalize_shards(
    directory: Path, keys_by_path: dict[Path, list[str]], total_bytes: int
) -> None:
    """Rename the shards as transformers expects, and write an index if there are several."""
    shard_count = len(keys_by_path)
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(keys_by_path.items(), start=1):
        suffix = f"-{number:05}-of-{shard_count:05}" if shard_count > 1 else ""
        name = f"model{suffix}.safetensors"
        path.chmod(directory.stat().st_mode & 0o666)  # safetensors creates files with mode 0600
        path.rename(directory / name)
        weight_map |= dict.fromkeys(keys, name)
    if shard_count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
