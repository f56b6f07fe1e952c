"""Ridge regression from streamed normal equations, forward selection, and conjugate gradients.

1. Accumulate XᵀX [features, features] and XᵀY [features, targets] over batches.
2. Optionally choose a subset of the features by greedy forward selection.
3. Solve (XᵀX + Λ) ΔW = XᵀY − XᵀX W₀ in float64, so that the ridge penalty Λ shrinks the solution
   toward a prior W₀ instead of zero.

A bias is regressed as the weight of a constant last feature.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from interp_audit.hooks.kernels import matmul
from interp_audit.models.weight_mapping import WeightAndBias

_GRAM_BLOCK_SIZE = 512  # columns per product; only the lower triangle of XᵀX is computed


def append_bias_feature(features: Tensor, template: WeightAndBias) -> Tensor:
    """Append a column of ones to `features` [tokens, d_in] if `template` has a bias."""
    if template.bias is None:
        return features
    return torch.nn.functional.pad(features, (0, 1), value=1)


def to_augmented_matrix(linear_map: WeightAndBias) -> Tensor:
    """Return the weight [d_out, d_in], with the bias, if there is one, as an extra last column."""
    weight, bias = linear_map
    return weight if bias is None else torch.cat([weight, bias[:, None]], 1)


def from_augmented_matrix(matrix: Tensor, template: WeightAndBias) -> WeightAndBias:
    """Invert `to_augmented_matrix`. The last column is a bias if `template` has one."""
    if template.bias is None:
        return WeightAndBias(matrix.contiguous())
    return WeightAndBias(matrix[:, :-1].contiguous(), matrix[:, -1].contiguous())


@dataclass(frozen=True)
class RidgeRegression:
    """The normal equations of a ridge regression of targets Y on features X."""

    gram: Tensor  # XᵀX [features, features]
    cross_products: Tensor  # XᵀY [features, targets]
    penalties: Tensor  # the diagonal of Λ [features]

    @classmethod
    def from_batches(
        cls, batches: Iterable[tuple[Tensor, Tensor]], relative_penalty: float
    ) -> RidgeRegression:
        """Accumulate batches of features [tokens, features] and targets [tokens, targets].

        Each feature's penalty is `relative_penalty` times its sum of squares.
        """
        for batch_index, (features, targets) in enumerate(batches):
            feature_count = features.shape[1]
            if batch_index == 0:
                lower_gram = features.new_zeros(feature_count, feature_count)
                cross_products = features.new_zeros(feature_count, targets.shape[1])
            transposed = features.T.contiguous()
            cross_products += matmul(transposed, targets)
            for start in range(0, feature_count, _GRAM_BLOCK_SIZE):
                columns = slice(start, start + _GRAM_BLOCK_SIZE)
                lower_gram[start:, columns] += matmul(transposed[start:], transposed[columns].T)
        gram = lower_gram.tril() + lower_gram.tril(-1).T
        square_sums = lower_gram.diagonal()
        penalties = relative_penalty * (square_sums + 1e-3 * square_sums.mean() + 1e-20)
        return cls(gram, cross_products, penalties)

    def restrict_to_features(self, indices: Tensor) -> RidgeRegression:
        """Return the regression that has only the features at `indices`."""
        return RidgeRegression(
            self.gram[indices][:, indices], self.cross_products[indices], self.penalties[indices]
        )

    def solve(self, prior: Tensor) -> Tensor:
        """Return the weights [targets, features], shrunk toward `prior` of the same shape."""
        gram = self.gram.double()
        residual_products = self.cross_products - gram @ prior.double().T
        update = torch.linalg.solve(gram + self.penalties.diag(), residual_products)
        return prior + update.T.to(prior)

    def select_feature_groups(
        self, group_count: int, group_size: int, selection_count: int
    ) -> Tensor:
        """Return the sorted indices of the `selection_count` groups that forward selection chooses.

        The first `group_count * group_size` features are candidates, and any others are always
        included. Each step adds the group that reduces the squared error most.
        """
        candidate_count = group_count * group_size
        gram, cross_products = self._partial_out_trailing_features(candidate_count)
        # `group_grams` [group_count, group_size, group_size] and `cross_products` are conditional
        # on the selected groups, whose incremental Cholesky factor is `cholesky_rows`.
        blocks = gram.unflatten(0, (-1, group_size)).unflatten(2, (-1, group_size))
        group_grams = blocks.diagonal(dim1=0, dim2=2).movedim(-1, 0).clone()
        group_penalties = self.penalties[:candidate_count].view(-1, group_size).diag_embed()
        cholesky_rows = gram.new_zeros(selection_count * group_size, candidate_count)
        is_selected = gram.new_zeros(group_count, dtype=torch.bool)
        for row_count in range(0, len(cholesky_rows), group_size):
            reductions = _compute_error_reductions(group_grams + group_penalties, cross_products)
            best_group = int(reductions.masked_fill_(is_selected, -1).argmax())
            is_selected[best_group] = True
            features = slice(best_group * group_size, (best_group + 1) * group_size)
            previous_rows = cholesky_rows[:row_count]
            conditional_gram = gram[features] - previous_rows[:, features].T @ previous_rows
            pivot = conditional_gram[:, features] + group_penalties[best_group]
            whitening = torch.linalg.cholesky_ex(pivot).L.inverse()
            new_rows = whitening @ conditional_gram
            cholesky_rows[row_count : row_count + group_size] = new_rows
            cross_products.addmm_(new_rows.T, whitening @ cross_products[features], alpha=-1)
            rows_by_group = new_rows.view(group_size, group_count, group_size)
            group_grams -= (rows_by_group[..., None] * rows_by_group[..., None, :]).sum(0)
        return is_selected.nonzero()[:, 0]

    def _partial_out_trailing_features(self, count: int) -> tuple[Tensor, Tensor]:
        """Return XᵀX + Λ and XᵀY of the first `count` features, with the others regressed out."""
        penalized_gram = self.gram + self.penalties.diag()
        gram = penalized_gram[:count, :count]
        cross_products = self.cross_products[:count].clone()
        if count < len(penalized_gram):
            trailing_gram = penalized_gram[count:, count:]
            mixed_gram = penalized_gram[count:, :count]
            coefficients = torch.linalg.solve(trailing_gram.double(), mixed_gram.double()).to(gram)
            gram -= matmul(mixed_gram.T, coefficients)
            cross_products -= matmul(coefficients.T, self.cross_products[count:])
        return gram, cross_products


def _compute_error_reductions(group_grams: Tensor, cross_products: Tensor) -> Tensor:
    """Return how much each feature group, added alone, would reduce the squared error."""
    group_count, group_size, _ = group_grams.shape
    if group_size == 1:
        return torch.linalg.vector_norm(cross_products, dim=1).square() / group_grams.flatten()
    products_by_group = cross_products.view(group_count, group_size, -1)
    return (products_by_group * torch.linalg.solve(group_grams, products_by_group)).sum((1, 2))


def solve_conjugate_gradient(
    apply_matrix: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    right_hand_side: Tensor,
    step_count: int,
    independent_rows: bool,
) -> Tensor:
    """Approximately solve `apply_matrix(x) == right_hand_side`, by `step_count` steps from zero.

    x is a matrix. With `independent_rows`, each of its rows is a separate linear system.
    """

    def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1 if independent_rows else (0, 1), keepdim=True).clamp(min=1e-30)

    solution = torch.zeros_like(right_hand_side)
    residual = right_hand_side
    direction = precondition(residual)
    squared_norm = compute_inner_product(residual, direction)
    for _ in range(step_count):
        image = apply_matrix(direction)
        step_size = squared_norm / compute_inner_product(direction, image)
        solution = solution + step_size * direction
        residual = residual - step_size * image
        preconditioned = precondition(residual)
        previous_squared_norm = squared_norm
        squared_norm = compute_inner_product(residual, preconditioned)
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return solution
