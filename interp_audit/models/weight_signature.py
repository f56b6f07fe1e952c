"""Identify a model's weights by a small, fixed sample of each matrix.

A hash would change with the dtype. Signatures are compared within bfloat16 rounding, regardless of
the names and order of the matrices. Controller files store them, so the sampling must never change.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

WeightSignature = list[list[float]]  # [matrix, SIGNATURE_WIDTH]
SIGNATURE_WIDTH = 16
_STRIDE = 2_654_435_761  # a prime, which distributes the sampled indices over a matrix


def compute_weight_signature(matrices: Iterable[Tensor]) -> WeightSignature:
    """Return `SIGNATURE_WIDTH` elements of each matrix, at indices that depend only on its size."""
    offsets = torch.arange(1, SIGNATURE_WIDTH + 1) * _STRIDE
    signature = []
    for matrix in matrices:
        flat_indices = (offsets % matrix.numel()).to(matrix.device)
        signature.append(matrix.detach().take(flat_indices).float().tolist())
    return signature


def are_signatures_close(a: WeightSignature, b: WeightSignature) -> bool:
    """Return whether each row of either signature equals a row of the other, up to rounding."""
    is_close = torch.isclose(torch.tensor(a)[:, None], torch.tensor(b), rtol=2**-7, atol=1e-7)
    rows_match = is_close.all(-1)  # [len(a), len(b)]
    return bool(rows_match.any(0).all() and rows_match.any(1).all())
