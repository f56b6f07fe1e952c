"""The pipeline of `robustness`: score one model at a time, or read its cached scores."""

import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from interp_audit.data.sources import Pair
from interp_audit.hooks.model import HookedTransformer
from interp_audit.hooks.model_loader import ModelInput, ModelLoader
from interp_audit.inference.notes import build_model_notes
from interp_audit.models.resolution import Checkpoint, resolve_checkpoint
from interp_audit.patching.pair_selection import PairSelection
from interp_audit.patching.results import Robustness
from interp_audit.patching.robustness.analysis import analyze_robustness
from interp_audit.patching.robustness.score_cache import CacheEntry, CacheSettings
from interp_audit.patching.robustness.scores import RobustnessScores, score_pairs
from interp_audit.records import Provenance


class AttachableController(Protocol):
    def is_compatible(self, model: HookedTransformer) -> bool: ...

    def attach(self, model: HookedTransformer) -> AbstractContextManager[list[str]]:
        """Return a context that yields notes. It raises if `model` is not compatible."""


@dataclass(frozen=True)
class _ScoredModel:
    scores: RobustnessScores
    notes: list[str]
    used_controller: bool


def measure_robustness[Result: Robustness](
    result_type: type[Result],
    models: Mapping[str, ModelInput],
    selection: PairSelection,
    *,
    loader: ModelLoader,
    controller: AttachableController | None,
    cache: CacheSettings | None,
    reference: str,
    seed: int,
) -> Result:
    """Score the named `models` on the pairs of `selection`, and return a `result_type`.

    `controller` is attached to each compatible model, and must be compatible with at least one.
    """
    device_config = loader.device_config
    # Resolve every name before loading any model, so that an invalid name fails early.
    sources = {
        name: resolve_checkpoint(model) if isinstance(model, str | os.PathLike) else model
        for name, model in models.items()
    }
    last_name = list(sources)[-1]
    notes = list(selection.notes)
    scores_by_model: dict[str, RobustnessScores] = {}
    cached_models = []
    used_controller = False
    for name, source in sources.items():
        entry = None
        # A controller changes the scores, and a loaded model may have been edited or hooked.
        if cache and controller is None and isinstance(source, Checkpoint):
            entry = CacheEntry.from_checkpoint(
                cache.directory, source, device_config, selection.pairs
            )
        if entry and (cached_scores := entry.read()):
            scores_by_model[name] = cached_scores
            cached_models.append(name)
            continue
        scored = _score_model(
            name,
            loader.load(source),
            selection.pairs,
            controller,
            requires_controller=name == last_name and not used_controller,
        )
        scores_by_model[name] = scored.scores
        notes += scored.notes
        used_controller |= scored.used_controller
        if cache and cache.is_writable and entry and not entry.write(scored.scores):
            notes.append(f"The scores of {name} could not be cached in {cache.directory}.")
        if not isinstance(source, HookedTransformer):
            gc.collect()  # reference cycles in the bridge would keep the weights in memory

    for name, scores in scores_by_model.items():
        notes += build_model_notes(name, scores.info, scores.unk_rate)
    model_infos = {name: scores.info for name, scores in scores_by_model.items()}
    return analyze_robustness(
        result_type,
        selection.pairs,
        scores_by_model,
        cached_models=cached_models,
        reference=reference,
        provenance=Provenance(models=model_infos, data=selection.data_info, seed=seed),
        notes=notes,
    )


def _score_model(
    name: str,
    model: HookedTransformer,
    pairs: Sequence[Pair],
    controller: AttachableController | None,
    requires_controller: bool,
) -> _ScoredModel:
    """Score `model` on `pairs`, with `controller` attached if it is compatible.

    With `requires_controller`, an incompatible `controller` raises an `InputError`.
    """
    if controller is None:
        return _ScoredModel(score_pairs(model, pairs), notes=[], used_controller=False)
    if requires_controller or controller.is_compatible(model):
        with controller.attach(model) as notes:
            return _ScoredModel(score_pairs(model, pairs), notes, used_controller=True)
    note = f"The controller is for another model, so {name} runs without it."
    return _ScoredModel(score_pairs(model, pairs), [note], used_controller=False)
