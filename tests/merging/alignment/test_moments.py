import numpy as np
import torch

from interp_audit.merging.alignment.moments import PairedMoments, RunningMoments


def test_paired_moments_match_numpy_with_large_mean():
    a, b = 1000 + torch.randn(2, 500, 4, generator=torch.Generator().manual_seed(0))
    moments = PairedMoments()
    for batches in zip(a.split(64), b.split(64), strict=True):
        moments.update(*batches)
    np.testing.assert_allclose(
        moments.compute_correlation(), np.corrcoef(a.T, b.T)[:4, 4:], atol=1e-4
    )
    np.testing.assert_allclose(moments.get_covariance(1, 1), np.cov(b.T, bias=True), atol=1e-4)


def test_running_moments_match_numpy_with_large_mean():
    samples = 1000 + torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    moments = RunningMoments()
    for batch in samples.split(64):
        moments.update(batch)
    expected = samples.double().numpy()
    np.testing.assert_allclose(moments.get_mean(), expected.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.get_variance(), expected.var(0), rtol=1e-5)
