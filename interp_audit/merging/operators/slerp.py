"""Spherical linear interpolation (SLERP), generalized to any number of parents.

1. Compute the cosines [parents, parents] between the flattened tensors.
2. Find the weighted Karcher mean of their directions by fixed-point iteration, as a linear
   combination of those directions. For two parents, its coefficients are SLERP's.
"""

import math

import numpy as np
import torch
from torch import Tensor

_COLLINEARITY_THRESHOLD = 0.9995  # on the absolute cosine
_ITERATION_COUNT = 200


def compute_slerp_coefficients(
    flat_tensors: list[Tensor], merge_weights: list[float], chunk_size: int
) -> list[float]:
    """Return the coefficients of the weighted sum that interpolates `flat_tensors` on the sphere.

    If a tensor is zero or all are collinear, return `merge_weights`, which must sum to 1.
    """
    chunk_groups = zip(*(tensor.split(chunk_size) for tensor in flat_tensors), strict=True)
    stacked_chunks = (torch.stack(chunks).double() for chunks in chunk_groups)
    gram = torch.as_tensor(sum(rows @ rows.T for rows in stacked_chunks)).cpu().numpy()
    norms = np.sqrt(gram.diagonal())
    if not norms.all():
        return merge_weights
    cosines = gram / np.outer(norms, norms)
    if not abs(cosines).min() <= _COLLINEARITY_THRESHOLD:  # also true for NaN
        return merge_weights

    def normalize_direction(coefficients: np.ndarray) -> np.ndarray:
        return coefficients / math.sqrt(coefficients @ cosines @ coefficients)

    coefficients = np.array(merge_weights)
    for _ in range(_ITERATION_COUNT):
        coefficients = normalize_direction(coefficients)
        angles = np.arccos(np.clip(cosines @ coefficients, -1, 1))
        coefficients += normalize_direction(merge_weights / np.sinc(angles / np.pi))
    return normalize_direction(coefficients).tolist()
