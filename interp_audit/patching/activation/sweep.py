"""The patch sweep: patch the modified text's activations into the original's forward pass.

A patch replaces the activation at one layer, head and position by that of a source prompt. Its
effect is delta_k = H_original − H_patched, where H is the next-token entropy at the last token.
Each patch is one run for the engine, which shares the computation that runs have in common.
"""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from interp_audit.data.sources import Pair, read_sentences
from interp_audit.hooks.interventions import Replace, Run, Site, Tokens
from interp_audit.hooks.model import HookedTransformer
from interp_audit.hooks.readouts import entropy
from interp_audit.inference.rounding_error import Metrics, subsample_evenly
from interp_audit.patching.token_alignment import AlignedPair, align_pairs
from interp_audit.progress import show_progress
from interp_audit.stats import Floats

_SUBSAMPLE_PATCH_COUNT = 128  # patches on which the rounding noise is measured
_UNPATCHED_RUN_COUNT = 2  # the original and the modified text


@dataclass(frozen=True)
class SweepConfig:
    site: str  # "resid", "attn", "mlp" or "head"
    position_mode: str  # "edit", "last" or "each"
    control_count: int  # random-source baselines per patch
    seed: int


@dataclass(frozen=True)
class PatchEffects:
    """The effects of one pair's patches. The head axis has size 1 for a site without heads."""

    pair: AlignedPair
    total_effect: float  # H_original − H_modified
    positions: list[int]  # negative indices: those requested, and those that the hand-off needs
    delta_k: Floats  # [layer, head, position]
    control_delta_k: Floats | None  # the mean over random sources, at the requested positions
    kl_to_uniform: float  # ln(vocabulary size) − H_original

    def get_delta_k(self, position_mode: str) -> Floats:
        """Return `delta_k` [layer, head, position] at the positions of `position_mode`."""
        positions = self.pair.get_patch_positions(position_mode)
        return self.delta_k[..., [self.positions.index(position) for position in positions]]


def run_patch_sweep(
    model: HookedTransformer, pairs: Sequence[Pair], config: SweepConfig
) -> list[PatchEffects]:
    """Patch each of `pairs` at every layer, head and position that `config` selects."""
    heads = range(model.cfg.n_heads) if config.site == "head" else [None]
    sites = [
        [Site(config.site, layer, head) for head in heads] for layer in range(model.cfg.n_layers)
    ]
    aligned_pairs = align_pairs(pairs, model.tokens)
    control_prompts = _load_control_prompts(model) if config.control_count else []
    plans = [_plan_patches(pair, sites, control_prompts, config) for pair in aligned_pairs]

    run_counts = [_UNPATCHED_RUN_COUNT + int(plan.compute_nonzero_mask().sum()) for plan in plans]
    with show_progress(f"Patching {model.name}", sum(run_counts)) as progress_callback:
        runs = (run for plan in plans for run in plan.iterate_runs())
        entropies = model.engine.read(runs, entropy, progress_callback=progress_callback)
    entropies_by_pair = np.split(entropies.double().numpy(), np.cumsum(run_counts)[:-1])
    max_entropy = math.log(model.cfg.d_vocab)
    return [
        plan.compute_effects(pair_entropies, config.control_count, max_entropy)
        for plan, pair_entropies in zip(plans, entropies_by_pair, strict=True)
    ]


def compute_subsample_effects(
    model: HookedTransformer, pairs: Sequence[Pair], config: SweepConfig
) -> Metrics:
    """Sweep a few of `pairs` at the first patched position, to measure the rounding noise."""
    patches_per_pair = model.cfg.n_layers * (model.cfg.n_heads if config.site == "head" else 1)
    subsample = subsample_evenly(pairs, _SUBSAMPLE_PATCH_COUNT // patches_per_pair)
    position_mode = "edit" if config.position_mode == "each" else config.position_mode
    config = replace(config, position_mode=position_mode, control_count=0)
    sweep = run_patch_sweep(model, subsample, config)
    return {
        "K − ln 2": np.array([effects.total_effect for effects in sweep]),
        "delta_k": np.stack([effects.get_delta_k(position_mode) for effects in sweep]),
    }


class _PatchSource(NamedTuple):
    """Patches `position` of the original with the activation at `source_position` of `ids`."""

    position: int
    ids: Tokens
    source_position: int


@dataclass(frozen=True)
class _PatchPlan:
    """The patches of one pair: each of `sources` at each of `sites`."""

    pair: AlignedPair
    sites: list[list[Site]]  # [layer][head]
    positions: list[int]
    sources: list[_PatchSource]  # the modified text at each of `positions`, then the baselines

    def compute_nonzero_mask(self) -> NDArray[np.bool_]:
        """Return which patches [source, layer, head] can have an effect. The others are not run.

        A patch in the last layer cannot reach a later token, and a patch from the original's own
        tokens changes nothing.
        """
        mask = np.ones((len(self.sources), len(self.sites), len(self.sites[0])), bool)
        mask[[source.position != -1 for source in self.sources], -1] = False
        mask[[source.ids == self.pair.original.ids for source in self.sources]] = False
        return mask

    def iterate_runs(self) -> Iterator[Run]:
        """Yield the original's run, the modified text's run, and one run per nonzero patch."""
        original_ids = self.pair.original.ids
        yield Run(original_ids)
        yield Run(self.pair.modified.ids)
        for source_index, layer, head in np.argwhere(self.compute_nonzero_mask()).tolist():
            position, source_ids, source_position = self.sources[source_index]
            patch = Replace(self.sites[layer][head], position, source_ids, source_position)
            yield Run(original_ids, replace=(patch,))

    def compute_effects(
        self, entropies: Floats, control_count: int, max_entropy: float
    ) -> PatchEffects:
        """Convert the `entropies` of the runs from `iterate_runs` to the patches' effects."""
        original_entropy, modified_entropy = entropies[:_UNPATCHED_RUN_COUNT]
        mask = self.compute_nonzero_mask()
        effects = np.zeros(mask.shape)
        effects[mask] = original_entropy - entropies[_UNPATCHED_RUN_COUNT:]
        delta_k, baselines = np.split(np.moveaxis(effects, 0, -1), [len(self.positions)], axis=-1)
        control_delta_k = None
        if control_count:
            control_delta_k = np.mean(np.split(baselines, control_count, axis=-1), axis=0)
        return PatchEffects(
            pair=self.pair,
            # With equal tokens, rounding error must not count as an effect to recover.
            total_effect=0.0 if self.pair.has_same_tokens else original_entropy - modified_entropy,
            positions=self.positions,
            delta_k=delta_k,
            control_delta_k=control_delta_k,
            kl_to_uniform=max_entropy - original_entropy,
        )


def _plan_patches(
    pair: AlignedPair,
    sites: list[list[Site]],
    control_prompts: Sequence[Tokens],
    config: SweepConfig,
) -> _PatchPlan:
    """Choose the positions to patch in `pair`, and the sources of its patches and baselines."""
    requested_positions = pair.get_patch_positions(config.position_mode)
    positions = set(requested_positions)
    if config.site == "resid":
        positions |= {pair.edit_position, -1}  # for the hand-off
    sources = [
        _PatchSource(position, pair.modified.ids, position) for position in sorted(positions)
    ]
    for index in range(config.control_count):
        rng = random.Random(f"{config.seed}:{index}:{pair.original.text}:{pair.modified.text}")
        baselines = _draw_control_sources(pair, control_prompts, rng)
        sources += [source for source in baselines if source.position in requested_positions]
    return _PatchPlan(pair, sites, sorted(positions), sources)


def _load_control_prompts(model: HookedTransformer) -> list[Tokens]:
    """Tokenize the bundled sample, truncated to the context length, as baseline source prompts.

    The job's other pairs are not used, because they can be near duplicates of the patched pair.
    """
    unlimited_tokenizer = replace(model.tokens, context_length=sys.maxsize)
    texts = unlimited_tokenizer.encode(read_sentences("sample"))
    return [text.ids[: model.cfg.n_ctx] for text in texts]


def _draw_control_sources(
    pair: AlignedPair, control_prompts: Sequence[Tokens], rng: random.Random
) -> list[_PatchSource]:
    """Draw one unrelated prompt, and a source position in it for each position from the edit on.

    The prompt's start token is never drawn.
    """
    pair_ids = (pair.original.ids, pair.modified.ids)
    candidates = [ids for ids in control_prompts if ids not in pair_ids]
    source_ids = candidates[int(rng.random() * len(candidates))]
    return [
        _PatchSource(position, source_ids, 1 + int(rng.random() * (len(source_ids) - 1)))
        for position in pair.get_patch_positions("each")
    ]
