"""Test whether a quantity known before merging predicts the outcome on held-out models.

Each model of a group is one training seed. Pairs that share a seed are dependent, so the null
distribution permutes the seeds of the outcomes, keeps the predictors, and fits again. That
permutation test is exact if the grid has every pair of its seeds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.stats import false_discovery_control, rankdata

from interp_audit.merging.audit.results import PredictorTest
from interp_audit.stats import Floats, compute_spearman

RIDGE_PREDICTOR = "ridge"  # a ridge regression on all predictors
MIN_TESTABLE_SEED_COUNT = 6  # fewer seeds have too few permutations
_MIN_PAIR_COUNT = 3  # for a rank correlation, or for fitting on a grid
_PERMUTATION_CHUNK_SIZE = 500
_MAX_PERMUTATION_COUNT = 20_000
# A test stops once this many permutations reach its AUROC, so only small p-values are expensive.
_STOPPING_EXCEEDANCE_COUNT = 50
_AUROC_TOLERANCE = 1e-12
_RIDGE_PENALTY_PER_PAIR = 0.25

Booleans = NDArray[np.bool_]


@dataclass(frozen=True)
class PairGrid:
    """The predictors and one outcome of a group's pairs. Each array has one element per pair."""

    group: str
    outcome: str
    pairs: Sequence[tuple[str, str]]
    predictors: dict[str, Floats]
    values: Floats  # of the outcome

    @property
    def seeds(self) -> list[str]:
        return list(dict.fromkeys(seed for pair in self.pairs for seed in pair))

    @property
    def labels(self) -> Booleans:
        """Whether each pair's outcome is above the median."""
        return self.values > np.median(self.values)

    @property
    def varying_predictors(self) -> list[str]:
        """The names of the predictors that are not constant up to rounding."""
        return [
            name
            for name, column in self.predictors.items()
            if len(column) and np.ptp(column) > 1e-9 * abs(column).max()
        ]

    @property
    def is_testable(self) -> bool:
        has_enough_seeds = len(self.seeds) >= MIN_TESTABLE_SEED_COUNT
        return has_enough_seeds and bool(self.labels.any() and self.varying_predictors)

    def select_complete_subgrid(self) -> PairGrid:
        """Drop the seed that lacks the most pairs, until the remaining seeds have every pair."""
        seeds = self.seeds
        present_pairs = set(map(frozenset, self.pairs))
        while True:
            missing = [p for p in combinations(seeds, 2) if frozenset(p) not in present_pairs]
            if not missing:
                break
            seeds.remove(max(seeds, key=lambda seed: sum(seed in pair for pair in missing)))
        indices = [index for index, pair in enumerate(self.pairs) if set(pair) <= set(seeds)]
        return replace(
            self,
            pairs=[self.pairs[index] for index in indices],
            predictors={name: column[indices] for name, column in self.predictors.items()},
            values=self.values[indices],
        )

    def compute_z_scores(self, predictor_names: Sequence[str]) -> Floats:
        """Return the standardized predictors, [pair, predictor]."""
        features = np.stack([self.predictors[name] for name in predictor_names], 1)
        return (features - features.mean(0)) / features.std(0)

    def permute_labels(self, rng: np.random.Generator, permutation_count: int) -> Booleans:
        """Return the labels under random permutations of the seeds, [permutation, pair]."""
        seed_indices = {seed: index for index, seed in enumerate(self.seeds)}
        seed_count = len(seed_indices)
        first, second = np.array([(seed_indices[a], seed_indices[b]) for a, b in self.pairs]).T
        label_matrix = np.zeros((seed_count, seed_count), bool)
        label_matrix[first, second] = label_matrix[second, first] = self.labels
        identities = np.tile(np.arange(seed_count), (permutation_count, 1))
        permutations = rng.permuted(identities, axis=1)
        return label_matrix[permutations[:, first], permutations[:, second]]


class _CrossValidator:
    """Scores each fold's pairs by a predictor's sign, or a ridge, fitted on the other pairs.

    `features` is [pair, predictor], and each fold is a mask of its held-out pairs. Both fits are
    linear in the labels, so they are precomputed for all permutations. A pair's scores from several
    folds are added.
    """

    def __init__(self, features: Floats, folds: Sequence[Booleans]) -> None:
        pair_count, predictor_count = features.shape
        self._is_scored = np.any(folds, 0)
        self._features = features[self._is_scored]
        self._folds = np.array(folds)[:, self._is_scored].astype(float)
        # Centered on each fold's training pairs, and zero for its held-out pairs.
        self._training_features = np.zeros((len(folds), pair_count, predictor_count))
        self._ridge_matrix = np.zeros((pair_count, pair_count))  # maps labels to held-out scores
        for fold_features, is_held_out in zip(self._training_features, folds, strict=True):
            centered = features - features[~is_held_out].mean(0)
            training = centered[~is_held_out]
            fold_features[~is_held_out] = training
            penalty = _RIDGE_PENALTY_PER_PAIR * len(training) * np.eye(predictor_count)
            coefficient_map = np.linalg.solve(training.T @ training + penalty, fold_features.T)
            self._ridge_matrix[is_held_out] += centered[is_held_out] @ coefficient_map

    def compute_scores(self, labels: Booleans, predictor_index: int) -> Floats:
        """Map `labels` [permutation, pair] to scores [permutation, held-out pair].

        The `predictor_index` after the last predictor selects the ridge.
        """
        if predictor_index == self._features.shape[1]:
            return labels @ self._ridge_matrix[self._is_scored].T
        covariances = labels @ self._training_features[:, :, predictor_index].T
        signs = np.sign(covariances.round(9))
        return signs @ self._folds * self._features[:, predictor_index]

    def compute_aurocs(self, labels: Booleans, predictor_index: int) -> Floats:
        """Return the held-out AUROC for each row of `labels`, from the Mann-Whitney statistic."""
        is_positive = labels[:, self._is_scored]
        positive_count, negative_count = is_positive.sum(1), (~is_positive).sum(1)
        ranks = rankdata(self.compute_scores(labels, predictor_index), axis=1)
        u_statistic = (ranks * is_positive).sum(1) - positive_count * (positive_count + 1) / 2
        return u_statistic / (positive_count * negative_count)


def run_seed_holdout_tests(grid: PairGrid, random_seed: int) -> list[PredictorTest]:
    """Test each predictor, holding out one seed at a time. A small grid is only correlated."""
    subgrid = grid.select_complete_subgrid()
    if not subgrid.is_testable:
        return compute_rank_correlations(grid)
    folds = [np.array([seed in pair for pair in subgrid.pairs]) for seed in subgrid.seeds]
    names = subgrid.varying_predictors
    return list(_run_permutation_tests([subgrid], names, folds, "seed", random_seed))


def run_size_holdout_tests(grids: Sequence[PairGrid], random_seed: int) -> Iterator[PredictorTest]:
    """Test each predictor on each grid, fitted on the others. `grids` has one per model size."""
    subgrids = [grid.select_complete_subgrid() for grid in grids]
    usable = [g for g in subgrids if len(g.pairs) >= _MIN_PAIR_COUNT and g.labels.any()]
    if len(usable) < 2:
        return
    shared_names = [
        name
        for name in usable[0].varying_predictors
        if all(name in grid.varying_predictors for grid in usable)
    ]
    for held_out in usable:
        if held_out.is_testable and shared_names:
            ordered = [held_out, *(grid for grid in usable if grid is not held_out)]
            fold = np.concatenate([np.full(len(grid.pairs), grid is held_out) for grid in ordered])
            yield from _run_permutation_tests(ordered, shared_names, [fold], "size", random_seed)


def compute_rank_correlations(grid: PairGrid) -> list[PredictorTest]:
    """Return each predictor's Spearman correlation with the outcome, without a p-value."""
    if len(grid.pairs) < _MIN_PAIR_COUNT:
        return []
    return [
        PredictorTest(
            group=grid.group,
            held_out=None,
            outcome=grid.outcome,
            predictor=name,
            n=len(grid.pairs),
            spearman=compute_spearman(grid.predictors[name], grid.values),
        )
        for name in grid.varying_predictors
    ]


def apply_fdr_correction(tests: Sequence[PredictorTest]) -> list[PredictorTest]:
    """Return `tests` with Benjamini-Hochberg q-values, treating all p-values as one family."""
    p_values = [test.p for test in tests if test.p is not None]
    q_values = iter(false_discovery_control(p_values).tolist() if p_values else [])
    return [
        test if test.p is None else test.model_copy(update={"q": next(q_values)}) for test in tests
    ]


def _run_permutation_tests(
    grids: Sequence[PairGrid],
    predictor_names: Sequence[str],
    folds: Sequence[Booleans],
    held_out: str,
    random_seed: int,
) -> Iterator[PredictorTest]:
    """Yield a test on `grids[0]` for each predictor, and for the ridge.

    `folds` mask the concatenated pairs of `grids`, and together hold out those of the first.
    Predictors are standardized within each grid.
    """
    features = np.concatenate([grid.compute_z_scores(predictor_names) for grid in grids])
    validator = _CrossValidator(features, folds)
    labels = np.concatenate([grid.labels for grid in grids])[None]
    test_grid = grids[0]
    rng = np.random.default_rng(random_seed)
    label_chunks: list[Booleans] = []  # permuted labels, drawn on demand for all predictors
    for index, name in enumerate([*predictor_names, RIDGE_PREDICTOR]):
        [auroc] = validator.compute_aurocs(labels, index)
        [scores] = validator.compute_scores(labels, index)
        null_aurocs = np.empty(0)
        for chunk_index in range(_MAX_PERMUTATION_COUNT // _PERMUTATION_CHUNK_SIZE):
            if chunk_index == len(label_chunks):
                permuted = [grid.permute_labels(rng, _PERMUTATION_CHUNK_SIZE) for grid in grids]
                label_chunks.append(np.hstack(permuted))
            chunk_aurocs = validator.compute_aurocs(label_chunks[chunk_index], index)
            null_aurocs = np.append(null_aurocs, chunk_aurocs)
            exceedance_count = (null_aurocs >= auroc - _AUROC_TOLERANCE).sum()
            if exceedance_count >= _STOPPING_EXCEEDANCE_COUNT:
                break
        predictor_values = scores if name == RIDGE_PREDICTOR else test_grid.predictors[name]
        yield PredictorTest(
            group=test_grid.group,
            held_out=held_out,
            outcome=test_grid.outcome,
            predictor=name,
            n=len(test_grid.pairs),
            spearman=compute_spearman(predictor_values, test_grid.values),
            auroc=auroc,
            null_mean=null_aurocs.mean(),
            p=(1 + exceedance_count) / (1 + len(null_aurocs)),
            roc=_compute_roc_curve(scores, test_grid.labels),
        )


def _compute_roc_curve(scores: Floats, labels: Booleans) -> list[tuple[float, float]]:
    """Return (false positive rate, true positive rate) at each threshold, from (0, 0) on."""
    thresholds = [np.inf, *np.unique(scores)[::-1]]
    return [
        ((scores[~labels] >= threshold).mean(), (scores[labels] >= threshold).mean())
        for threshold in thresholds
    ]
