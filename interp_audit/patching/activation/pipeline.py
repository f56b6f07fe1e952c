"""The pipeline of `patch`: run the sweep, measure its rounding noise, and analyze it."""

from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.notes import build_model_notes
from interp_audit.inference.rounding_error import measure_rounding_noise
from interp_audit.patching.activation.recovery import analyze_sweep
from interp_audit.patching.activation.sweep import (
    SweepConfig,
    compute_subsample_effects,
    run_patch_sweep,
)
from interp_audit.patching.pair_selection import PairSelection
from interp_audit.patching.results import Patching
from interp_audit.patching.token_alignment import compute_unk_rate
from interp_audit.records import Provenance


def run_activation_patching[Result: Patching](
    result_type: type[Result],
    model: HookedTransformer,
    selection: PairSelection,
    config: SweepConfig,
    controller_notes: list[str],
) -> Result:
    """Patch `model` on the pairs of `selection`, and return a `result_type`."""
    sweep = run_patch_sweep(model, selection.pairs, config)
    model_info = measure_rounding_noise(
        model, lambda: compute_subsample_effects(model, selection.pairs, config)
    )
    unk_rate = compute_unk_rate((effects.pair for effects in sweep), model.tokens)
    notes = selection.notes + controller_notes + build_model_notes(model.name, model_info, unk_rate)
    same_token_count = sum(effects.pair.has_same_tokens for effects in sweep)
    if same_token_count:
        notes.append(
            f"Pairs whose texts give the same tokens, and so have no effect: {same_token_count:,}."
        )
    provenance = Provenance(
        models={model.name: model_info}, data=selection.data_info, seed=config.seed
    )
    return analyze_sweep(
        result_type,
        selection.pairs,
        sweep,
        config,
        unk_rate=unk_rate,
        provenance=provenance,
        notes=notes,
    )
