import pytest
import torch
from scipy.optimize import linear_sum_assignment

from interp_audit.merging.alignment.solvers import solve_assignment, solve_entropic_transport


def test_preconditioned_assignment_matches_scipy():
    scores = torch.randn(1100, 1100, generator=torch.Generator().manual_seed(0))
    scores += 3 * scores[0]
    expected = linear_sum_assignment(scores.numpy(), maximize=True)[1]
    assert solve_assignment(scores).tolist() == expected.tolist()


@pytest.mark.parametrize("scale", [1, 10, 5000])
def test_entropic_transport_matches_log_domain_sinkhorn(scale):
    noise = torch.randn(40, 40, generator=torch.Generator().manual_seed(0)).double()
    logits = scale * (noise + noise[0].outer(noise[1]))
    expected = logits
    for _ in range(200):
        expected = expected.log_softmax(0).log_softmax(1)
    torch.testing.assert_close(solve_entropic_transport(logits, 200), expected.exp())
