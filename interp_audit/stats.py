"""Confidence intervals: a cluster bootstrap, jackknives, and Wilson's interval.

A cluster is the set of rows with one label, such as the pairs that share a sentence. Means and
regression coefficients are functions of sums, so one matrix product resamples every layer and head
at once. Correlations and statistics over seeds use a jackknife.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp_audit.records import Interval, Record

BOOTSTRAP_DRAW_COUNT = 2000
MIN_CLUSTER_COUNT = 5  # resampling fewer clusters gives no meaningful interval
MIN_SEED_COUNT = 4
_DRAW_CHUNK_SIZE = 100
_MAX_R = 1 - 1e-12  # keeps Fisher's z finite

Floats = NDArray[np.float64]


class Resampler:
    """A seeded cluster bootstrap. Rows with equal `labels` are dependent, and drawn together.

    Each method returns the statistic of the sample itself at index 0, followed by that of each
    draw. There are no draws with fewer than `MIN_CLUSTER_COUNT` clusters. Every call uses the same
    draws, so the results of two calls are paired.
    """

    def __init__(self, labels: Sequence[Hashable], seed: int) -> None:
        self._cluster_indices = _index_labels(labels)
        self._cluster_count = len(np.unique(self._cluster_indices))
        self._seed = seed

    def resample_sums(self, values: ArrayLike) -> Floats:
        """Sum `values` [row, ...] over rows, giving [1 + draw, ...]."""
        cluster_sums = _sum_by_label(np.asarray(values, float), self._cluster_indices)
        sums = [cluster_sums.sum(0, keepdims=True)]
        if self._cluster_count >= MIN_CLUSTER_COUNT:
            chunks = _draw_cluster_counts(self._cluster_count, self._seed)
            sums += [np.tensordot(counts, cluster_sums, 1) for counts in chunks]
        return np.concatenate(sums)

    def resample_means(self, values: Floats) -> Floats:
        """Average `values` [row, ...] over rows, giving [1 + draw, ...]."""
        ones = _reshape_to_broadcast(np.ones(len(values)), values.ndim)
        return self.resample_sums(values) / self.resample_sums(ones)

    def resample_nanmeans(self, values: Floats) -> Floats:
        """Average the entries of `values` [row] that are not NaN, giving [1 + draw]."""
        is_defined = ~np.isnan(values)
        sums = self.resample_sums(np.stack([is_defined, np.where(is_defined, values, 0)], -1))
        if len(np.unique(self._cluster_indices[is_defined])) < MIN_CLUSTER_COUNT:
            sums = sums[:1]
        counts, totals = sums.T
        return _divide_or_nan(totals, counts)

    def fit_through_origin(self, x: Floats, y: Floats) -> Floats:
        """Regress each column of `y` [row, ...] on `x` [row] without an intercept.

        Return the least-squares coefficients, as [1 + draw, ...].
        """
        x = _reshape_to_broadcast(x, y.ndim)
        return _divide_or_nan(self.resample_sums(x * y), self.resample_sums(x * x))


class Correlation(Record):
    n: int
    r: float | None = None
    r_interval: Interval = None
    p: float | None = None
    spearman: float | None = None


def summarize_bootstrap(name: str, resampled: Floats) -> dict[str, Any]:
    """Return the record fields `name` and `name_interval` for a `Resampler` result [1 + draw]."""
    return {
        name: to_finite_or_none(resampled[0]),
        f"{name}_interval": compute_percentile_interval(resampled),
    }


def compute_percentile_interval(resampled: Floats) -> Interval:
    """Return the 95% interval of `resampled` [1 + draw], or None if over 5% are undefined."""
    draws = resampled[1:]
    finite_draws = draws[np.isfinite(draws)]
    if len(finite_draws) < 0.95 * BOOTSTRAP_DRAW_COUNT or np.isnan(resampled[0]):
        return None
    low, high = np.quantile(finite_draws, [0.025, 0.975])
    return float(low), float(high)


def estimate_proportion(name: str, flags: ArrayLike, labels: Sequence[Hashable]) -> dict[str, Any]:
    """Return the mean of `flags` as the field `name`, and Wilson's interval as `name_interval`.

    A bootstrap interval of all-false `flags` would have zero width. The sample size is the number
    of distinct `labels`, which is conservative where rows share a label.
    """
    proportion = float(np.mean(np.asarray(flags)))
    n = len(set(labels))
    z = NormalDist().inv_cdf(0.975)
    center = proportion + z**2 / (2 * n)
    half_width = z * np.sqrt(proportion * (1 - proportion) / n + (z / n) ** 2 / 4)
    low, high = np.clip(np.array([center - half_width, center + half_width]) / (1 + z**2 / n), 0, 1)
    return {name: proportion, f"{name}_interval": (min(proportion, low), max(proportion, high))}


def compute_jackknife_interval(
    name: str,
    rows: Mapping[tuple[str, str], ArrayLike],
    statistic: Callable[[Floats], float | None] = np.mean,
    limit: float = np.inf,
    min_seed_count: int = MIN_SEED_COUNT,
) -> dict[str, Any]:
    """Return `statistic` of `rows` as the field `name`, and its 95% interval as `name_interval`.

    The keys of `rows` are pairs of seeds, and the jackknife leaves out one seed at a time. It uses
    Student's t, since a bootstrap of so few seeds is too narrow. The interval is clipped to
    ±`limit`, and is None with fewer than `min_seed_count` seeds.
    """
    from scipy.special import stdtrit

    values = np.array(list(rows.values()))
    seeds = sorted({seed for pair in rows for seed in pair})
    estimate = statistic(values) if rows else None
    subsets = [values[[seed not in pair for pair in rows]] for seed in seeds]
    interval = None
    if estimate is not None and len(seeds) >= min_seed_count and all(map(len, subsets)):
        replicates = np.array([statistic(subset) for subset in subsets], float)
        degrees_of_freedom = len(seeds) - 1
        half_width = stdtrit(degrees_of_freedom, 0.975) * replicates.std() * degrees_of_freedom**0.5
        if np.isfinite(half_width):
            low, high = max(estimate - half_width, -limit), min(estimate + half_width, limit)
            interval = float(low), float(high)
    return {name: None if estimate is None else float(estimate), f"{name}_interval": interval}


def compute_spearman(x: Floats, y: Floats) -> float | None:
    """Return Spearman's ρ, or None for fewer than 3 rows or a constant `x` or `y`."""
    from scipy.stats import spearmanr

    if len(x) < 3 or np.ptp(x) == 0 or np.ptp(y) == 0:
        return None
    return float(spearmanr(x, y).statistic)


def correlate(x: Floats, y: Floats, labels: Sequence[Hashable]) -> Correlation:
    """Correlate `x` and `y` over the rows where neither is NaN.

    The result is undefined for fewer than 3 rows or a constant. The interval and p are from one
    t statistic: Fisher's z over its standard error, from a jackknife that leaves out the rows of
    one label at a time. So p < 0.05 if and only if the interval excludes 0.
    """
    from scipy.special import stdtr, stdtrit

    rows = np.flatnonzero(~np.isnan(x + y))
    spearman = compute_spearman(x[rows], y[rows])
    if spearman is None:
        return Correlation(n=len(rows))
    x, y = x[rows] - x[rows].mean(), y[rows] - y[rows].mean()
    terms = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], -1)
    sums = _sum_by_label(terms, _index_labels([labels[row] for row in rows.tolist()]))
    r = _compute_pearson(np.vstack([sums.sum(0), sums.sum(0) - sums]).T)  # full, then leave-one-out
    if len(sums) < MIN_CLUSTER_COUNT or np.isnan(r).any():
        return Correlation(n=len(rows), r=to_finite_or_none(r[0]), spearman=spearman)
    z = np.arctanh(r.clip(-_MAX_R, _MAX_R))
    degrees_of_freedom = len(sums) - 1
    standard_error = max(z[1:].std() * degrees_of_freedom**0.5, np.finfo(float).eps)
    half_width = stdtrit(degrees_of_freedom, 0.975) * standard_error
    return Correlation(
        n=len(rows),
        r=r[0],
        r_interval=(min(np.tanh(z[0] - half_width), r[0]), max(np.tanh(z[0] + half_width), r[0])),
        p=2 * stdtr(degrees_of_freedom, -abs(z[0]) / standard_error),
        spearman=spearman,
    )


def is_above_zero(interval: Interval) -> bool:
    return interval is not None and interval[0] > 0


def is_below_zero(interval: Interval) -> bool:
    return interval is not None and interval[1] < 0


def is_significant(interval: Interval) -> bool:
    """Return whether `interval` is defined and excludes 0."""
    return is_above_zero(interval) or is_below_zero(interval)


def to_finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@lru_cache(maxsize=1)
def _draw_cluster_counts(cluster_count: int, seed: int) -> list[NDArray[np.uint8]]:
    """Return how often each bootstrap draw contains each cluster, as chunks of [draw, cluster]."""
    rng = np.random.default_rng(seed)
    draws = (
        np.bincount(rng.integers(cluster_count, size=cluster_count), minlength=cluster_count)
        for _ in range(BOOTSTRAP_DRAW_COUNT)
    )
    chunk_count = BOOTSTRAP_DRAW_COUNT // _DRAW_CHUNK_SIZE
    return [np.array(list(islice(draws, _DRAW_CHUNK_SIZE)), np.uint8) for _ in range(chunk_count)]


def _index_labels(labels: Sequence[Hashable]) -> NDArray[np.int_]:
    """Number the distinct `labels` in order of first occurrence."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(label, len(indices)) for label in labels], int)


def _sum_by_label(rows: Floats, label_indices: NDArray[np.int_]) -> Floats:
    """Add up the `rows` [row, ...] with equal `label_indices`, giving [label, ...]."""
    totals = np.zeros((label_indices.max(initial=-1) + 1, *rows.shape[1:]))
    np.add.at(totals, label_indices, rows)
    return totals


def _compute_pearson(sums: Floats) -> Floats:
    """Return r for each column of `sums`, whose rows are the sums of 1, x, y, x², y² and xy."""
    n, sx, sy, sxx, syy, sxy = sums
    variance_x, variance_y = n * sxx - sx**2, n * syy - sy**2
    is_constant = (variance_x <= 1e-10 * n * sxx) | (variance_y <= 1e-10 * n * syy)  # to rounding
    scale = np.sqrt(np.where(is_constant, 0, variance_x * variance_y))
    return np.clip(_divide_or_nan(n * sxy - sx * sy, scale), -1, 1)


def _reshape_to_broadcast(vector: Floats, ndim: int) -> Floats:
    """Reshape `vector` [row] to [row, 1, ...], with `ndim` dimensions."""
    return np.expand_dims(vector, tuple(range(1, ndim)))


def _divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """Divide elementwise, giving NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)
