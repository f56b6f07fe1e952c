"""Compute the recovery of each layer and head from the effects of a patch sweep.

Recovery is the coefficient of a regression through the origin, over pairs, of delta_k on K − ln 2.
It is 1 where a patch reproduces the total effect, and 0 where it reproduces none. Per-pair ratios
would diverge for small effects. Recovery is undefined unless K − ln 2 is a clear denominator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from interp_audit.data.sources import Pair
from interp_audit.models.tokenizer import TokenizedText
from interp_audit.patching.activation.denominator import explain_unclear_recovery
from interp_audit.patching.activation.handoff import compute_handoff
from interp_audit.patching.activation.sweep import PatchEffects, SweepConfig
from interp_audit.patching.results import LN2, HeadRecovery, LayerRecovery, PatchedPair, Patching
from interp_audit.records import Provenance
from interp_audit.stats import Floats, Resampler, summarize_bootstrap


def analyze_sweep[Result: Patching](
    result_type: type[Result],
    pairs: Sequence[Pair],
    sweep: Sequence[PatchEffects],
    config: SweepConfig,
    *,
    unk_rate: float,
    provenance: Provenance,
    notes: list[str],
) -> Result:
    """Return a `result_type` with the recovery by layer and head, and the hand-off.

    Recovery is taken at the first patched position. For the head site, a layer's is the mean over
    its heads.
    """
    patched_pairs = [
        _build_patched_pair(pair, effects, config)
        for pair, effects in zip(pairs, sweep, strict=True)
    ]
    metrics = _bootstrap_metrics(patched_pairs, sweep, config)
    layer_count, head_count, _ = sweep[0].delta_k.shape
    layers = [
        LayerRecovery(layer=layer, **_summarize_metrics(metrics, layer, slice(None)))
        for layer in range(layer_count)
    ]
    heads = []
    if config.site == "head":
        heads = [
            HeadRecovery(
                layer=layer, head=head, **_summarize_metrics(metrics, layer, slice(head, head + 1))
            )
            for layer, head in np.ndindex(layer_count, head_count)
        ]
    return result_type(
        provenance=provenance,
        notes=notes,
        model=next(iter(provenance.models)),
        site=config.site,
        positions=config.position_mode,
        controls=config.control_count,
        unk_rate=unk_rate,
        pairs=patched_pairs,
        layers=layers,
        heads=heads,
        handoff=compute_handoff(patched_pairs, config.seed) if config.site == "resid" else None,
    )


def _bootstrap_metrics(
    pairs: Sequence[PatchedPair], sweep: Sequence[PatchEffects], config: SweepConfig
) -> dict[str, Floats]:
    """Return each metric of `LayerRecovery` by field name, as [1 + draw, layer, head]."""
    resampler = Resampler([pair.original for pair in pairs], config.seed)
    total_effects = np.array([effects.total_effect for effects in sweep])
    delta_k = np.stack([effects.get_delta_k(config.position_mode)[..., 0] for effects in sweep])
    recovery = resampler.fit_through_origin(total_effects, delta_k)
    is_unclear = explain_unclear_recovery(pairs) is not None
    if is_unclear:
        recovery[:] = np.nan
    metrics = {"delta_k": resampler.resample_means(delta_k), "recovery": recovery}
    if not config.control_count:
        return metrics

    baselines = [effects.control_delta_k for effects in sweep]
    control_delta_k = np.stack([values[..., 0] for values in baselines if values is not None])
    control_recovery = resampler.fit_through_origin(total_effects, control_delta_k)
    if is_unclear or explain_unclear_recovery(pairs, control=True):
        control_recovery[:] = np.nan
    return metrics | {
        "control_delta_k": resampler.resample_means(control_delta_k),
        "control_recovery": control_recovery,
        "excess_recovery": recovery - control_recovery,
    }


def _summarize_metrics(metrics: Mapping[str, Floats], layer: int, heads: slice) -> dict[str, Any]:
    """Return the estimate and interval of each of `metrics` at `layer`, averaged over `heads`."""
    fields: dict[str, Any] = {}
    for name, resampled in metrics.items():
        fields |= summarize_bootstrap(name, resampled[:, layer, heads].mean(-1))
    return fields


def _build_patched_pair(pair: Pair, effects: PatchEffects, config: SweepConfig) -> PatchedPair:
    """Convert the `effects` of `pair` to the stored record."""
    aligned = effects.pair
    baselines = effects.control_delta_k
    has_handoff = config.site == "resid"
    positions = aligned.get_patch_positions(config.position_mode)

    def get_span_tokens(text: TokenizedText) -> list[str]:
        return [text.get_token_text(index) for index in aligned.get_edited_span(text)]

    return PatchedPair(
        **asdict(pair),
        k=LN2 + effects.total_effect,
        delta_k=_to_nested_list(effects.get_delta_k(config.position_mode), config),
        control_delta_k=None if baselines is None else _to_nested_list(baselines, config),
        original_span=get_span_tokens(aligned.original),
        modified_span=get_span_tokens(aligned.modified),
        tokens=[aligned.original.get_token_text(position) for position in positions],
        edit_delta_k=effects.get_delta_k("edit").ravel().tolist() if has_handoff else None,
        last_delta_k=effects.get_delta_k("last").ravel().tolist() if has_handoff else None,
        edit_is_last=aligned.edit_position == -1,
        kl_to_uniform=effects.kl_to_uniform,
    )


def _to_nested_list(delta_k: Floats, config: SweepConfig) -> list[Any]:
    """Convert `delta_k` [layer, head, position] to lists, without the axes that are not swept."""
    if config.position_mode != "each":
        delta_k = delta_k[..., 0]
    if config.site != "head":
        delta_k = delta_k[:, 0]
    return delta_k.tolist()
