"""Whether the edits' effect on the entropy is large enough to be the denominator of a ratio.

The test, which docs/methods.md defines, needs no bootstrap, so it also applies to a single pair.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from interp_audit.patching.results import LN2, PatchedPair
from interp_audit.stats import Floats

_MIN_EFFECT = 0.2  # nats
# Within `_NEAR_UNIFORM_KL` nats of the uniform distribution, as in an untrained model, all entropy
# changes are small.
_NEAR_UNIFORM_KL = 1.0
_MIN_EFFECT_NEAR_UNIFORM = 0.005
_MAX_REQUIRED_EFFECT = 1.0  # nats
_MIN_SENTENCE_COUNT = 4  # fewer sentences count as this many, which bounds their ratios at 2


def explain_unclear_effect(pairs: Sequence[PatchedPair], delta_k: Floats) -> str | None:
    """Return why `delta_k` [pair, ...] cannot be divided by the effect of `pairs`, or None."""
    pair_counts = Counter(pair.original for pair in pairs)
    sentence_count = len(pair_counts)
    weights = [1 / pair_counts[pair.original] for pair in pairs]  # each sentence counts once

    def compute_max_rms(values: Floats) -> float:
        """Return the largest weighted root mean square over pairs of `values` [pair, ...]."""
        return float(np.sqrt(np.average(values**2, axis=0, weights=weights).max()))

    effect = compute_max_rms(np.array([pair.k - LN2 for pair in pairs]))
    if not effect:
        return "no pair changes the entropy, so there is no effect to recover"
    kl = np.mean([np.inf if pair.kl_to_uniform is None else pair.kl_to_uniform for pair in pairs])
    min_effect = _MIN_EFFECT_NEAR_UNIFORM if kl < _NEAR_UNIFORM_KL else _MIN_EFFECT
    min_effect /= sentence_count**0.5
    description = f"the edits change the entropy by only {effect:.2g} nats (root mean square)"
    if effect < min_effect:
        return f"{description}, and a ratio needs at least {min_effect:.2g}"
    numerator = compute_max_rms(delta_k)
    scaled_effect = effect * max(sentence_count, _MIN_SENTENCE_COUNT) ** 0.5
    if scaled_effect < min(numerator, _MAX_REQUIRED_EFFECT):
        return f"{description}, while a patch changes it by {numerator:.2g}"
    return None


def explain_unclear_recovery(pairs: Sequence[PatchedPair], control: bool = False) -> str | None:
    """Apply `explain_unclear_effect` to the first patched position, or to its `control`."""
    rows = []
    for pair in pairs:
        delta_k = pair.control_delta_k if control and pair.control_delta_k else pair.delta_k
        rows.append(np.reshape(delta_k, (-1, len(pair.tokens)))[:, 0])
    return explain_unclear_effect(pairs, np.array(rows))
