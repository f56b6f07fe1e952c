"""The settings that all groups of an audit share."""

from dataclasses import dataclass

import torch

from interp_audit.defaults import CALIBRATION_CONTEXT
from interp_audit.errors import InputError
from interp_audit.merging.merger import MergeSettings
from interp_audit.merging.merger_factory import MergerFactory
from interp_audit.models.devices import DeviceConfig, format_dtype
from interp_audit.models.dtypes import is_half_precision
from interp_audit.validation import validate_integer, validate_range


@dataclass(frozen=True)
class AuditConfig:
    """The validated settings that all groups share."""

    merge_settings: MergeSettings
    dtype: str
    point_count: int  # per interpolation curve, including its ends
    device: str | None
    ray_address: str | None

    @classmethod
    def from_options(
        cls,
        *,
        tokens: int | None,
        steps: int,
        density: float | None,
        seed: int,
        points: int,
        device: str | None,
        dtype: str | torch.dtype | None,
        ray: str | None,
    ) -> AuditConfig:
        """Validate the arguments of `audit` that have these names."""
        if density is not None:
            density = validate_range("density", density, 0, 1, exclude_low=True)
        merger_factory = MergerFactory.from_options(
            calibration=None,
            n=None,
            column=None,
            tokens=tokens,
            context=CALIBRATION_CONTEXT,
            steps=steps,
            seed=seed,
            density=density,
        )
        torch_dtype = _select_driver_device(device, dtype, ray).dtype
        if is_half_precision(torch_dtype):
            raise InputError(
                "Half precision is too coarse for the differences that an audit measures. "
                'Use `dtype="float32"`.'
            )
        return cls(
            merge_settings=merger_factory.settings,
            dtype=format_dtype(torch_dtype),
            point_count=validate_integer("points", points, 3),
            device=device,
            ray_address=ray,
        )

    @property
    def driver_device_config(self) -> DeviceConfig:
        """The device and dtype of the calling process."""
        return _select_driver_device(self.device, self.dtype, self.ray_address)

    @property
    def interpolation_weights(self) -> list[float]:
        """The second parent's weights along a curve, except 0, 0.5 and 1, which other jobs have."""
        step_count = self.point_count - 1
        return [step / step_count for step in range(1, step_count) if 2 * step != step_count]


def _select_driver_device(
    device: str | None, dtype: str | torch.dtype | None, ray_address: str | None
) -> DeviceConfig:
    """With Ray, only the workers use `device`, so the driver needs no GPU."""
    return DeviceConfig.from_options("cpu" if ray_address else device, dtype)
