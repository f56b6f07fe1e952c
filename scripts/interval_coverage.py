"""Measure how often a small sample's 95% confidence intervals contain the population value.

    python scripts/interval_coverage.py runs/whitespace_study

The argument is the output directory of `whitespace_study.py` with a large --n, whose pairs are
treated as the population.
"""

import sys
from pathlib import Path

import numpy as np

import interp_audit as ia
from interp_audit.patching.results import LN2
from interp_audit.records import Interval
from interp_audit.stats import Resampler, compute_percentile_interval, correlate
from interp_audit.tables import Table

TRIAL_COUNT = 200
SAMPLE_SIZES = (60, 250)


def contains_value(interval: Interval, value: float) -> bool:
    return interval is not None and interval[0] <= value <= interval[1]


def main(directory: Path) -> None:
    robustness = ia.load_result(directory / "robustness")
    k_by_model = {model.model: np.array(model.k) for model in robustness.models}
    patch_results = [ia.load_result(path) for path in sorted(directory.glob("patch-*"))]
    # For each result, [pair, 2]: the total effect and the first layer's patch effect.
    effects_by_result = [
        np.array([(pair.k - LN2, pair.delta_k[0]) for pair in result.pairs])
        for result in patch_results
    ]
    rng = np.random.default_rng(0)
    rows = []
    for sample_size in SAMPLE_SIZES:
        resampler = Resampler(range(sample_size), 0)
        is_recovery_covered = []
        is_correlation_covered = []
        for _ in range(TRIAL_COUNT):
            indices = rng.integers(len(robustness.pairs), size=sample_size)
            for result, effects in zip(patch_results, effects_by_result, strict=True):
                slopes = resampler.fit_through_origin(*effects[indices].T)
                interval = compute_percentile_interval(slopes)
                is_recovery_covered.append(contains_value(interval, result.layers[0].recovery))
            for agreement in robustness.agreement:
                k_a = k_by_model[agreement.a][indices]
                k_b = k_by_model[agreement.b][indices]
                interval = correlate(k_a, k_b, range(sample_size)).r_interval
                is_correlation_covered.append(contains_value(interval, agreement.r))
        rows.append(
            {
                "sentences": sample_size,
                "first layer's recovery": np.mean(is_recovery_covered),
                "r": np.mean(is_correlation_covered),
            }
        )
    print(Table("Coverage of 95% intervals", rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
