import numpy as np
import pytest
from scipy import stats

from interp_audit.stats import (
    Resampler,
    compute_percentile_interval,
    correlate,
    estimate_proportion,
    is_significant,
)

rng = np.random.default_rng(0)
X = rng.normal(size=80)
Y = 0.6 * X + rng.normal(size=80)


def compute_scipy_interval(statistic):
    result = stats.bootstrap((X, Y), statistic, paired=True, method="percentile", rng=1)
    return pytest.approx(tuple(result.confidence_interval), abs=0.02)


def test_intervals_match_scipy_bootstrap():
    resampler = Resampler(range(80), 0)
    assert compute_percentile_interval(resampler.resample_means(Y)) == compute_scipy_interval(
        lambda x, y: y.mean()
    )
    assert compute_percentile_interval(
        resampler.fit_through_origin(X, Y)
    ) == compute_scipy_interval(lambda x, y: x @ y / (x @ x))


def test_correlation_interval_and_p_equal_an_explicit_jackknife():
    labels = np.arange(80) % 30
    z = np.arctanh(stats.pearsonr(X, Y).statistic)
    leave_one_out_r = [stats.pearsonr(X[labels != i], Y[labels != i]).statistic for i in range(30)]
    pseudovalues = 30 * z - 29 * np.arctanh(leave_one_out_r)
    distribution = stats.t(29, z, stats.sem(pseudovalues))
    result = correlate(X, Y, labels.tolist())
    assert result.r_interval == pytest.approx(np.tanh(distribution.interval(0.95)))
    assert result.p == pytest.approx(2 * distribution.cdf(0))


@pytest.mark.parametrize("rho", [0, 0.5])
@pytest.mark.parametrize("pairs_per_sentence", [1, 3])
def test_correlation_coverage_with_heavy_tails_and_shared_sentences(rho, pairs_per_sentence):
    """For rho = 0, the false-positive rate is 1 − coverage."""
    generator = np.random.default_rng(1)
    labels = np.repeat(np.arange(60), pairs_per_sentence)
    covered = []
    for _ in range(500):
        x, noise = generator.standard_t(3, (2, 60))[:, labels]
        x, noise = (x, noise) + generator.standard_t(3, (2, len(labels))) / 2
        result = correlate(x, rho * x + (1 - rho**2) ** 0.5 * noise, labels.tolist())
        assert (result.p < 0.05) == is_significant(result.r_interval)
        covered.append(result.r_interval[0] <= rho <= result.r_interval[1])
    assert 0.91 <= np.mean(covered) <= 0.98


def test_correlation_from_one_outlier_is_not_significant():
    x, y = np.append(X[:40], 8), np.append(X[40:], 8)
    result = correlate(x, y, range(41))
    assert stats.pearsonr(x, y).pvalue < 1e-3
    assert result.p > 0.05 and not is_significant(result.r_interval)


@pytest.mark.parametrize("sign", [1, -1])
def test_perfect_correlation_has_a_degenerate_interval(sign):
    result = correlate(X, sign * X, range(80))
    assert (result.r, *result.r_interval, result.p) == pytest.approx((sign, sign, sign, 0))


@pytest.mark.parametrize("count", [0, 7, 60])
def test_proportion_has_wilson_interval(count):
    expected = stats.binomtest(count, 60).proportion_ci(method="wilson")
    result = estimate_proportion("x", np.arange(60) < count, range(60))
    assert result == {"x": count / 60, "x_interval": pytest.approx(tuple(expected))}


def test_duplicate_rows_do_not_narrow_interval():
    once = correlate(X, Y, range(80))
    repeated = correlate(np.tile(X, 4), np.tile(Y, 4), [*range(80)] * 4)
    assert repeated.r_interval == pytest.approx(once.r_interval)
    assert repeated.p == pytest.approx(once.p)


def test_undefined_statistics_are_none():
    assert correlate(X[:2], Y[:2], range(2)).r is None
    assert correlate(X, np.full(80, 0.7), range(80)).r is None
    for result in (correlate(X[:4], Y[:4], range(4)), correlate(X, np.eye(80)[0], range(80))):
        assert result.r is not None and (result.r_interval, result.p) == (None, None)
    assert correlate(np.where(X > 0, X, np.nan), Y, range(80)).n == (X > 0).sum()
