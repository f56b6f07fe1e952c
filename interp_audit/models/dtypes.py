"""Floating-point types."""

import torch


def is_half_precision(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a half-precision `dtype`, and else `dtype` itself."""
    return torch.promote_types(dtype, torch.float32)
