"""An independent implementation of TIES merging."""

import numpy as np
import torch


def compute_reference_ties(parents, base, weights, density):
    """Merge flat tensors as the TIES paper states it, element by element."""
    task_vectors = []
    for parent in parents:
        deltas = (parent - base).tolist()
        ranking = sorted(range(len(deltas)), key=lambda index: -abs(deltas[index]))
        retained = set(ranking[: max(1, int(density * len(deltas)))])
        task_vectors.append([delta if i in retained else 0 for i, delta in enumerate(deltas)])
    merged = []
    for base_value, deltas in zip(base.tolist(), zip(*task_vectors, strict=True), strict=True):
        sign = 1 if np.dot(deltas, weights) >= 0 else -1
        agreeing = [(d, w) for d, w in zip(deltas, weights, strict=True) if d * sign > 0]
        total_weight = sum(w for _, w in agreeing) or 1
        merged.append(base_value + sum(d * w for d, w in agreeing) / total_weight)
    return torch.tensor(merged)
