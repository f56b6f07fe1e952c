"""Sparsify a task vector [elements] chunk by chunk, to a given density.

TIES (Yadav et al., 2023) retains the entries of largest magnitude:

1. Estimate a narrow range for the threshold from a strided sample.
2. Count the magnitudes above that range, and select the exact threshold among those inside it.
3. Zero all entries below the threshold.

DARE (Yu et al., 2024) retains each entry with probability `density`, and divides it by `density`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Sparsifier = Callable[[Tensor, int], Tensor]  # takes a chunk and its offset in the task vector

_SAMPLE_SIZE = 4096
_QUANTILE_MARGIN = 0.025


class MagnitudeThreshold(NamedTuple):
    """Half-precision checkpoints have many equal deltas. Of those, the first ones are retained."""

    magnitude: float  # the smallest that is retained
    tie_end: int  # entries of exactly that magnitude are retained only below this index


def find_magnitude_threshold(
    parent: Tensor, base: Tensor, density: float, compute_dtype: torch.dtype, chunk_size: int
) -> MagnitudeThreshold:
    """Return the threshold that retains the largest fraction `density` of |`parent` − `base`|."""
    chunk_slices = [slice(start, start + chunk_size) for start in range(0, len(base), chunk_size)]

    def compute_magnitudes(indices: slice) -> np.ndarray:
        delta = parent[indices].to(compute_dtype) - base[indices].to(compute_dtype)
        return delta.abs_().cpu().numpy()

    retained_count = max(1, int(density * len(base)))
    odd_stride = (len(base) // _SAMPLE_SIZE) | 1
    sample = compute_magnitudes(slice(None, None, odd_stride))
    quantiles = np.clip([1 - density - _QUANTILE_MARGIN, 1 - density + _QUANTILE_MARGIN], 0, 1)
    # If the sample's range misses the threshold, the second pass ranks all magnitudes.
    for low, high in (np.quantile(sample, quantiles, method="nearest"), (0, np.inf)):
        above_count = 0
        candidate_chunks = []
        for magnitudes in map(compute_magnitudes, chunk_slices):
            is_above = magnitudes > high
            above_count += int(np.count_nonzero(is_above))
            candidate_chunks.append(magnitudes.compress(~(is_above | (magnitudes < low))))
        dropped_count = above_count + sum(map(len, candidate_chunks)) - retained_count
        if dropped_count >= 0 and above_count < retained_count:
            break
    candidates = np.concatenate(candidate_chunks)
    candidates.partition(dropped_count)
    threshold = candidates[dropped_count]

    remaining_ties = np.count_nonzero(candidates[dropped_count:] == threshold)
    for chunk_slice in chunk_slices:
        tie_indices = np.flatnonzero(compute_magnitudes(chunk_slice) == threshold)
        if 0 < remaining_ties <= len(tie_indices):
            last_tie = chunk_slice.start + int(tie_indices[remaining_ties - 1])
            return MagnitudeThreshold(float(threshold), tie_end=last_tie + 1)
        remaining_ties -= len(tie_indices)
    return MagnitudeThreshold(float(threshold), tie_end=len(base))


def trim_by_magnitude(threshold: MagnitudeThreshold, chunk: Tensor, offset: int) -> Tensor:
    """Zero, in place, the entries of `chunk` that `threshold` excludes. It starts at `offset`."""
    magnitudes = chunk.abs()
    mask = magnitudes > threshold.magnitude
    tie_end = max(0, threshold.tie_end - offset)
    mask[:tie_end] = magnitudes[:tie_end] >= threshold.magnitude
    return chunk.mul_(mask)


def drop_and_rescale(
    rng: np.random.Generator, density: float, chunk: Tensor, offset: int
) -> Tensor:
    """Zero each entry of `chunk` with probability 1 − `density`, and rescale the rest, in place."""
    mask = torch.from_numpy(rng.random(len(chunk), np.float32) < density)
    return chunk.mul_(mask.to(chunk.device)).div_(density)
