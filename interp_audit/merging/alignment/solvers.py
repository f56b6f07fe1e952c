"""Solvers that maximize <P, scores> over three sets of matrices P [n, n].

- Permutations: the linear assignment problem.
- Orthogonal matrices: the orthogonal Procrustes problem.
- Doubly stochastic matrices, with an entropy bonus: optimal transport by Sinkhorn's algorithm.
"""

from itertools import batched

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

_MIN_PRECONDITIONED_SIZE = 1024
_PRECONDITIONER_TEMPERATURES = (0.3, 0.1, 0.03)  # in standard deviations of the scores
_PRECONDITIONER_ITERATIONS = 15  # per temperature
_STABILIZATION_INTERVAL = 20  # a scale changes at most n-fold per iteration; n**20 fits float64


def solve_assignment(scores: Tensor) -> Tensor:
    """Return each row's column [n] in the assignment that maximizes the sum of `scores` [n, n].

    Ties are resolved in favor of the identity.
    """
    if len(scores) >= _MIN_PRECONDITIONED_SIZE:
        scores = _precondition_with_sinkhorn(scores)
    matrix = scores.cpu().numpy().astype(float)
    matrix.flat[:: len(matrix) + 1] += 1e-9  # the diagonal
    _, columns = linear_sum_assignment(matrix, maximize=True)
    return torch.from_numpy(columns).to(scores.device)


def _precondition_with_sinkhorn(scores: Tensor) -> Tensor:
    """Return `scores` plus row and column offsets that approximate the dual solution.

    Offsets do not change the optimal assignment, and make the exact solver several times faster.
    """
    score_std = scores.std() + 1e-20
    scores = scores.clone()
    for relative_temperature in _PRECONDITIONER_TEMPERATURES:
        temperature = relative_temperature * score_std
        scores -= scores.amax(1, keepdim=True)
        scores -= scores.amax(0)
        kernel = (scores / temperature).clamp_(min=-40).exp_()
        scores += temperature * _compute_sinkhorn_scales(kernel, _PRECONDITIONER_ITERATIONS).log()
    return scores


def solve_entropic_transport(logits: Tensor, iteration_count: int) -> Tensor:
    """Return the soft permutation [n, n] that Sinkhorn's algorithm makes of exp(`logits`).

    Each iteration normalizes the columns and then the rows. `logits` must be float64. The scales
    are periodically absorbed into the logarithms, so that entries that underflow can recover.
    """
    log_plan = logits.log_softmax(0).log_softmax(1)
    for iterations in batched(range(1, iteration_count), _STABILIZATION_INTERVAL, strict=False):
        column_scales = _compute_sinkhorn_scales(log_plan.exp(), len(iterations))
        log_plan = (log_plan + column_scales.log()).log_softmax(1)
    return log_plan.exp()


def _compute_sinkhorn_scales(kernel: Tensor, iteration_count: int) -> Tensor:
    """Alternately normalize the rows and columns of `kernel`, and return the column scales [n]."""
    column_scales = torch.ones_like(kernel[0])
    for _ in range(iteration_count):
        row_scales = 1 / (kernel @ column_scales)
        column_scales = 1 / (row_scales @ kernel)
    return column_scales


def solve_orthogonal_procrustes(matrices: Tensor) -> Tensor:
    """Return the nearest orthogonal matrix to each of `matrices` [..., n, n], in float64."""
    u, _, vh = torch.linalg.svd(matrices.double())
    return u @ vh
