import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from interp_audit.merging.corrections.mlp import Mlp
from interp_audit.merging.corrections.regression import RidgeRegression, solve_conjugate_gradient
from interp_audit.models.weight_mapping import WeightAndBias


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(0, 2))
def test_forward_selection_matches_brute_force_with_numpy(seed, group_size, fixed_feature_count):
    rng = np.random.default_rng(seed)
    group_count = 7
    x = rng.normal(size=(60, group_count * group_size + fixed_feature_count)) + rng.normal(
        size=(60, 1)
    )
    y = rng.normal(size=(60, 3))
    selected = []

    def compute_squared_error(group):
        columns = [g * group_size + i for g in [*selected, group] for i in range(group_size)]
        return np.linalg.lstsq(np.hstack([x[:, columns], x[:, group_count * group_size :]]), y)[
            1
        ].sum()

    for _ in range(3):
        selected.append(min(set(range(group_count)) - set(selected), key=compute_squared_error))
    batches = zip(torch.tensor(x).split(25), torch.tensor(y).split(25), strict=True)
    regression = RidgeRegression.from_batches(batches, 1e-12)
    assert regression.select_feature_groups(group_count, group_size, 3).tolist() == sorted(selected)
    actual = regression.solve(torch.zeros(3, x.shape[1], dtype=torch.float64))
    np.testing.assert_allclose(actual.T, np.linalg.lstsq(x, y)[0], atol=1e-7)


@pytest.mark.parametrize("independent_rows", [False, True])
def test_conjugate_gradient_solves_positive_definite_system(independent_rows):
    root, right_hand_side = torch.randn(
        2, 5, 5, generator=torch.Generator().manual_seed(0)
    ).double()
    matrix = root @ root.T + torch.eye(5)
    solution = solve_conjugate_gradient(
        lambda x: x @ matrix, lambda x: x, right_hand_side, 6, independent_rows
    )
    torch.testing.assert_close(solution @ matrix, right_hand_side)


@pytest.mark.parametrize("names", [("up",), ("gate", "up")])
def test_neuron_derivatives_match_finite_differences(names):
    torch.manual_seed(0)
    inputs = torch.randn(6, 4).double()
    weights = {name: WeightAndBias(torch.randn(5, 4).double()) for name in names}
    mlp = Mlp(weights, torch.nn.functional.silu, extra_weight=torch.empty(4, 0))

    def compute_neurons(shifted_name, shift):
        outputs = {name: inputs @ weights[name].weight.T for name in names}
        outputs[shifted_name] += shift
        if "gate" in names:
            return mlp.activation(outputs["gate"]) * outputs["up"]
        return mlp.activation(outputs["up"])

    for name in names:
        expected = (compute_neurons(name, 1e-5) - compute_neurons(name, -1e-5)) / 2e-5
        with torch.no_grad():
            torch.testing.assert_close(mlp._compute_derivatives(name, inputs), expected)
