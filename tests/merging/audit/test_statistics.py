from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import interp_audit as ia
from interp_audit.merging.audit.predictor_tests import (
    RIDGE_PREDICTOR,
    PairGrid,
    apply_fdr_correction,
    run_seed_holdout_tests,
    run_size_holdout_tests,
)
from interp_audit.stats import compute_jackknife_interval
from tests.helpers.paths import FIXTURES


def sample_pair_values(rng, seed_count, noise_std=0.5):
    """Return one value per pair: the sum of its two seeds' random effects, plus noise."""
    seed_effects = rng.normal(size=seed_count)
    first, second = np.triu_indices(seed_count, 1)
    return seed_effects[first] + seed_effects[second] + noise_std * rng.normal(size=len(first))


def simulate_grid(rng, name="size", seed_count=9, predictor_count=4, effect_size=0):
    """Return a complete grid in which only x0 depends on the outcome, by `effect_size`."""
    values = sample_pair_values(rng, seed_count)
    predictors = {f"x{i}": sample_pair_values(rng, seed_count) for i in range(predictor_count)}
    predictors["x0"] -= effect_size * values
    pairs = list(combinations(map(str, range(seed_count)), 2))
    return PairGrid(name, "rescue", pairs, predictors, values)


def test_seed_holdout_has_nominal_false_positive_rate():
    rng = np.random.default_rng(0)
    grids = [simulate_grid(rng) for _ in range(300)]
    runs = [apply_fdr_correction(run_seed_holdout_tests(grid, i)) for i, grid in enumerate(grids)]
    assert 0.025 < np.mean([test.p <= 0.05 for tests in runs for test in tests]) < 0.065
    assert np.mean([any(test.q <= 0.05 for test in tests) for tests in runs]) < 0.075
    # On the same grids, a test that assumes independent pairs rejects far too often.
    naive_p_values = [stats.spearmanr(grid.predictors["x0"], grid.values).pvalue for grid in grids]
    assert np.mean(np.array(naive_p_values) <= 0.05) > 0.2


def test_size_holdout_has_nominal_false_positive_rate():
    rng = np.random.default_rng(1)
    audits = [[simulate_grid(rng, name, predictor_count=2) for name in "abc"] for _ in range(100)]
    p_values = [test.p for grids in audits for test in run_size_holdout_tests(grids, 0)]
    assert len(p_values) == 900 and 0.025 < np.mean(np.array(p_values) <= 0.05) < 0.075


def test_true_predictor_is_detected_among_many():
    rng = np.random.default_rng(2)
    grids = [simulate_grid(rng, name, predictor_count=18, effect_size=4) for name in "abc"]
    tests = [*run_seed_holdout_tests(grids[0], 0), *run_size_holdout_tests(grids, 0)]
    significant = [test for test in apply_fdr_correction(tests) if test.q <= 0.05]
    holdouts = [test.held_out for test in significant if test.predictor == "x0"]
    assert holdouts == ["seed", "size", "size", "size"]
    assert sum(test.predictor not in ("x0", RIDGE_PREDICTOR) for test in significant) <= 1


def test_aurocs_match_an_explicit_loop_over_seeds():
    grid = simulate_grid(np.random.default_rng(3), effect_size=0.2)
    features = stats.zscore(np.stack(list(grid.predictors.values()), 1))
    labels = grid.values > np.median(grid.values)
    scores = np.zeros((36, 5))  # four predictors and the ridge
    for seed in grid.seeds:
        is_held_out = np.array([seed in pair for pair in grid.pairs])
        train_features, train_labels = features[~is_held_out], labels[~is_held_out]
        signs = [np.sign(np.corrcoef(column, train_labels)[0, 1]) for column in train_features.T]
        mean = train_features.mean(0)
        centered = train_features - mean
        gram = centered.T @ centered + 7 * np.eye(4)  # a penalty of 0.25 for each of 28 pairs
        coefficients = np.linalg.solve(gram, centered.T @ train_labels)
        test_features = features[is_held_out]
        scores[is_held_out] += np.c_[test_features * signs, (test_features - mean) @ coefficients]
    expected = stats.mannwhitneyu(scores[labels], scores[~labels]).statistic / 18**2
    tests = run_seed_holdout_tests(grid, 0)
    assert [test.auroc for test in tests] == pytest.approx(expected)
    roc_curves = [np.array(test.roc) for test in tests]
    assert [np.trapezoid(roc[:, 1], roc[:, 0]) for roc in roc_curves] == pytest.approx(expected)
    expected_spearman = stats.spearmanr(features[:, 0], grid.values).statistic
    assert tests[0].spearman == pytest.approx(expected_spearman)


def test_grid_with_too_few_seeds_gets_no_p_values():
    tests = run_seed_holdout_tests(simulate_grid(np.random.default_rng(4), seed_count=4), 0)
    assert {(test.held_out, test.p, test.auroc, test.n) for test in tests} == {
        (None, None, None, 6)
    }


def test_incomplete_grid_is_reduced_to_a_complete_subgrid():
    grid = simulate_grid(np.random.default_rng(4))
    predictors = {name: column[:-1] for name, column in grid.predictors.items()}
    grid = replace(grid, pairs=grid.pairs[:-1], predictors=predictors, values=grid.values[:-1])
    assert {test.n for test in run_seed_holdout_tests(grid, 0)} == {28}


@pytest.mark.parametrize("seed_count", [4, 9])
def test_jackknife_interval_has_nominal_coverage_for_dependent_pairs(seed_count):
    rng = np.random.default_rng(5)
    pairs = list(combinations("abcdefghi"[:seed_count], 2))
    is_covered = []
    for _ in range(2000):
        values = dict(zip(pairs, sample_pair_values(rng, seed_count), strict=True))
        low, high = compute_jackknife_interval("x", values)["x_interval"]
        is_covered.append(low < 0 < high)
    assert 0.94 < np.mean(is_covered) < 0.98
    three_seeds = dict.fromkeys(pairs[:2], 1)
    assert compute_jackknife_interval("x", three_seeds) == {"x": 1, "x_interval": None}


def test_headline_says_if_a_mean_ratio_excludes_pairs():
    headlines = " ".join(ia.load_result(FIXTURES / "audit_v1.json").format_headlines())
    assert headlines.count("defined for") == 1
    assert "a rescue of 72% (defined for 1 of 2 pairs)" in headlines
