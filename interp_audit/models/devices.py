"""Select a model's devices and dtype, and check that its weights fit in memory."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from interp_audit.errors import InputError
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.validation import validate_choice

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
_DEVICE_MAP_STRATEGIES = ("auto", "balanced", "sequential")
_MEMORY_OVERHEAD_FACTOR = 1.1  # times the size of the weights, to allow for activations

DeviceMap = str | dict[str, int | str]


def format_dtype(dtype: torch.dtype | str) -> str:
    """Return the name of `dtype` without the `torch.` prefix."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class DeviceConfig:
    """The dtype of a model's weights, and the devices that hold them."""

    dtype: torch.dtype
    devices: tuple[torch.device, ...]
    device_map: DeviceMap | None = None

    @classmethod
    def from_options(
        cls,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: DeviceMap | None = None,
    ) -> DeviceConfig:
        """Validate the user's options. The default is float32 on the first GPU, else the CPU."""
        torch_dtype = DTYPES[validate_choice("dtype", format_dtype(dtype or "float32"), DTYPES)]
        gpus = tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        if device_map is None:
            if device is None or device == "auto":
                device = gpus[0] if gpus else "cpu"
            return cls(torch_dtype, (_parse_device(device),))
        if device is not None:
            raise InputError("Pass `device` or `device_map`, not both.")
        if isinstance(device_map, dict):
            unique_devices = dict.fromkeys(map(_parse_device, device_map.values()))
            return cls(torch_dtype, tuple(unique_devices), device_map)
        strategy = validate_choice("device_map", device_map, _DEVICE_MAP_STRATEGIES)
        if not gpus:
            return cls(torch_dtype, (torch.device("cpu"),))
        return cls(torch_dtype, gpus, strategy)

    def with_compute_dtype(self) -> DeviceConfig:
        """Return a copy whose dtype is at least float32."""
        return replace(self, dtype=get_compute_dtype(self.dtype))

    def validate_model_fits(self, name: str, parameter_count: int) -> None:
        """Reject a model that exceeds the free memory, and suggest a dtype that would fit."""
        hint = self._suggest_smaller_dtype(parameter_count)
        if self.device_map is None and torch.cuda.device_count() > 1:
            hint += ', or shard it across the GPUs with `device_map="auto"`'
        self.validate_free_memory(name, parameter_count, hint)

    def validate_free_memory(self, name: str, element_count: int, hint: str) -> None:
        """Raise `InputError` if `element_count` values of `self.dtype` exceed the free memory.

        The message starts with `name`, the model or job that needs them, and ends with `hint`.
        """
        required_bytes = _estimate_bytes(element_count, self.dtype)
        free_bytes = self._get_total_free_memory()
        if required_bytes > free_bytes:
            devices = ", ".join(map(str, self.devices))
            raise InputError(
                f"{name} needs {_format_gib(required_bytes)} in {format_dtype(self.dtype)}, but "
                f"{_format_gib(free_bytes)} is free on {devices}. {hint}."
            )

    def _suggest_smaller_dtype(self, parameter_count: int) -> str:
        """Return a hint that names the widest dtype below `self.dtype` in which the model fits."""
        free_bytes = self._get_total_free_memory()
        for dtype in (torch.float32, torch.bfloat16):
            required_bytes = _estimate_bytes(parameter_count, dtype)
            if dtype.itemsize < self.dtype.itemsize and required_bytes <= free_bytes:
                return f'`dtype="{format_dtype(dtype)}"` would fit ({_format_gib(required_bytes)})'
        return "No dtype would fit: use a smaller model or more memory"

    def _get_total_free_memory(self) -> int:
        return sum(map(get_free_memory, self.devices))


def get_free_memory(device: torch.device) -> int:
    """Return the number of bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    available_bytes = psutil.virtual_memory().available
    if limit := _read_cgroup_memory_limit():
        return min(available_bytes, limit - psutil.Process().memory_info().rss)
    return available_bytes


def _read_cgroup_memory_limit() -> int | None:
    """Return the container's memory limit in bytes, or None if there is none."""
    path = Path("/sys/fs/cgroup/memory.max")
    text = path.read_text().strip() if path.exists() else ""
    return int(text) if text.isdigit() else None


def _parse_device(device: str | int | torch.device) -> torch.device:
    """Convert "cpu", "cuda", "cuda:N" or a GPU index to a device that exists."""
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    device_type, _, index = text.partition(":")
    if validate_choice("device", device_type, ["cpu", "cuda"]) == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if (index or "0") not in map(str, range(gpu_count)):
        raise InputError(
            f'There is no device {device}: {gpu_count} GPUs were found. Try `device="cpu"`.'
        )
    return torch.device("cuda", int(index or 0))


def _estimate_bytes(element_count: int, dtype: torch.dtype) -> float:
    return element_count * dtype.itemsize * _MEMORY_OVERHEAD_FACTOR


def _format_gib(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GiB"
