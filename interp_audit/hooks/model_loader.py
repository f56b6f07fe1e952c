"""Turn a `model` argument (a name, a path or a loaded model) into a `HookedTransformer`."""

import os
from dataclasses import dataclass

import torch

from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model import HookedTransformer, create_model_type_error
from interp_audit.models.devices import DeviceConfig, DeviceMap, format_dtype
from interp_audit.models.resolution import Checkpoint

ModelInput = StrPath | HookedTransformer | torch.nn.Module


@dataclass(frozen=True)
class ModelLoader:
    """The device and dtype arguments of a public function. None means that one was not passed."""

    device: str | None
    dtype: str | torch.dtype | None
    device_map: DeviceMap | None

    @property
    def device_config(self) -> DeviceConfig:
        return DeviceConfig.from_options(self.device, self.dtype, self.device_map)

    def load(self, model: ModelInput | Checkpoint) -> HookedTransformer:
        """Load or wrap `model`. A `HookedTransformer` must already have the requested options."""
        if not isinstance(model, HookedTransformer):
            return HookedTransformer.from_pretrained(
                model, device=self.device, dtype=self.dtype, device_map=self.device_map
            )
        requested = self.device_config
        actual_dtype = model.network.embedding.dtype
        has_device_option = self.device or self.device_map
        device_differs = has_device_option and not set(model.network.devices) <= set(
            requested.devices
        )
        dtype_differs = self.dtype and requested.dtype != actual_dtype
        if device_differs or dtype_differs:
            raise InputError(
                f"{model.name} is already loaded, in {format_dtype(actual_dtype)} on "
                f"{model.info.device}. Pass `device` and `dtype` to from_pretrained instead."
            )
        return model


def get_model_name(model: object) -> str:
    """Return the name or path that `model` was loaded from, without loading it."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if isinstance(model, torch.nn.Module):
        return getattr(model, "name_or_path", "") or type(model).__name__
    if not isinstance(model, HookedTransformer):
        raise create_model_type_error(model)
    return model.name
