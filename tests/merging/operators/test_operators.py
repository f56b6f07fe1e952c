import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import geometric_slerp

from interp_audit.merging.operators import elementwise, sparsification
from interp_audit.merging.operators.elementwise import MergeOperator
from tests.helpers.reference_ties import compute_reference_ties


def merge_tensors(name, weights, tensors, density=None, seed=0):
    return MergeOperator(name, weights, density, seed)._merge_tensors("x", tensors, torch.float32)


@given(st.integers(0, 10**6), st.integers(1, 70), st.floats(0.01, 1), st.integers(2, 4))
def test_ties_matches_reference_with_equal_deltas_across_chunks(seed, size, density, parent_count):
    generator = torch.Generator().manual_seed(seed)
    *parents, base = torch.randint(-4, 5, (parent_count + 1, size), generator=generator) / 4
    weights = [1, 0.5, 2, 0.25][:parent_count]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elementwise, "_CHUNK_SIZE", 16)
        actual = merge_tensors("ties", weights, [*parents, base], density)
    torch.testing.assert_close(actual, compute_reference_ties(parents, base, weights, density))


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_slerp_matches_scipy(seed, t):
    a, b = torch.nn.functional.normalize(
        torch.randn(2, 9, generator=torch.Generator().manual_seed(seed)).double()
    )
    actual = merge_tensors("slerp", [1 - t, t], [a, b])
    np.testing.assert_allclose(actual, geometric_slerp(a, b, t), atol=1e-5)


@given(st.integers(0, 10**6), st.lists(st.floats(0.1, 3), min_size=2, max_size=4))
def test_task_arithmetic_and_dare_at_density_1_equal_weighted_sum(seed, weights):
    generator = torch.Generator().manual_seed(seed)
    *parents, base = torch.randn(len(weights) + 1, 20, generator=generator)
    expected = base.numpy() + np.array(weights) @ (np.stack(parents) - base.numpy())
    for name, density in (("task-arithmetic", None), ("dare", 1)):
        actual = merge_tensors(
            name, weights, [tensor.clone() for tensor in (*parents, base)], density
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_slerp_averages_three_directions_and_is_linear_for_collinear_tensors():
    torch.testing.assert_close(
        merge_tensors("slerp", [1, 1, 1], [*torch.eye(3)]), torch.full((3,), 3**-0.5)
    )
    x = torch.arange(4.0)
    for other in (3 * x, -x, 0 * x):
        torch.testing.assert_close(merge_tensors("slerp", [1, 1], [x, other]), (x + other) / 2)


def test_dare_drops_independently_and_preserves_the_expectation():
    ones, base = torch.ones(300_000), torch.zeros(300_000)
    actual = merge_tensors("dare", [1, 10], [ones, ones, base], 0.25)
    values, counts = actual.unique(return_counts=True)
    assert values.tolist() == [0, 4, 40, 44]
    assert (counts / len(actual)).tolist() == pytest.approx(
        [9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=4e-3
    )
    assert not torch.equal(actual, merge_tensors("dare", [1, 10], [ones, ones, base], 0.25, seed=1))


@pytest.mark.parametrize("outlier_scale", [1, 1000])  # of the entries that are sampled
@pytest.mark.parametrize("density", [0.001, 0.3, 0.99])
def test_magnitude_threshold_of_large_tensor_matches_full_sort(density, outlier_scale):
    deltas = torch.randn(300_000, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    sample_stride = (len(deltas) // sparsification._SAMPLE_SIZE) | 1
    deltas[::sample_stride] *= outlier_scale
    threshold = sparsification.find_magnitude_threshold(
        deltas, torch.zeros_like(deltas), density, torch.float32, chunk_size=2**17
    )
    expected = deltas.abs().argsort(descending=True, stable=True)[: int(density * len(deltas))]
    trimmed = sparsification.trim_by_magnitude(threshold, deltas.clone(), offset=0)
    assert trimmed.nonzero()[:, 0].equal(expected.sort().values)
