"""Functions of next-token log-probabilities, for `Engine.read` and `Engine.unembed`."""

from torch import Tensor


def entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy in nats of each distribution in `log_probs` [..., d_vocab]."""
    return -(log_probs.exp() * log_probs).sum(-1)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p ‖ q) in nats, given log-probabilities [..., d_vocab]."""
    return (log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)


def log_probability(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Return the entry of `log_probs` [..., d_vocab] for each token id in `tokens` [...]."""
    return log_probs.gather(-1, tokens[..., None])[..., 0]
