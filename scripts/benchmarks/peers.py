"""The same jobs done with other tools, written as an experienced user of each would.

They take token ids, so their times include neither tokenization nor importing this package.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import Job

TokenIds = Sequence[int]
TokenizedPair = tuple[TokenIds, TokenIds, Sequence[Any]]  # original, modified, positions to use
ScoredSequence = tuple[int, TokenIds, int]  # row index, token ids, index of the first target token

_BATCH_SIZE = 32
_IGNORE_INDEX = -100


@dataclass(frozen=True)
class PeerModel:
    """A picklable reference to a transformers model."""

    directory: str
    dtype: str

    def load_config(self) -> Any:
        return AutoConfig.from_pretrained(self.directory)

    def load_model(self) -> Any:
        """Load the frozen model, on the GPU if there is one, and run one warm-up pass."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = AutoModelForCausalLM.from_pretrained(
            self.directory, dtype=self.dtype, device_map=device
        )
        model.requires_grad_(False)
        model(torch.zeros(1, 8, dtype=torch.long, device=device))
        return model

    def create_job(self, function: Callable[..., Any], *arguments: Any, wrap: Any = None) -> Job:
        """Return a job that times `function(wrap(model), *arguments)`, excluding load and wrap."""
        return partial(self._prepare_call, function, arguments, wrap)

    def _prepare_call(
        self, function: Callable[..., Any], arguments: Any, wrap: Any
    ) -> Callable[[], Any]:
        model = self.load_model()
        return partial(function, wrap(model) if wrap else model, *arguments)


def wrap_with_transformer_lens(model: Any) -> Any:
    import transformer_lens.patching  # noqa: F401 (so that the import is not timed)
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model.set_attn_implementation("eager")
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)


def wrap_with_nnsight(model: Any) -> Any:
    import nnsight

    return nnsight.NNsight(model)


def wrap_with_minicons(model: Any) -> Any:
    from minicons.scorer import IncrementalLMScorer

    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    return IncrementalLMScorer(model, str(model.device), tokenizer=tokenizer)


def _compute_entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.float().softmax(-1)).sum(-1)


def _pad_batch(texts: Sequence[TokenIds], device: torch.device, padding_value: int = 0) -> Tensor:
    """Right-pad `texts` into [batch, position]. A causal model needs no attention mask for that."""
    rows = [torch.tensor(ids) for ids in texts]
    return pad_sequence(rows, batch_first=True, padding_value=padding_value).to(device)


@torch.no_grad()
def patch_with_transformer_lens(bridge: Any, pairs: Sequence[TokenizedPair]) -> list[Tensor]:
    """Return each pair's delta_k as [layer, position], patching only the pair's positions."""
    import pandas as pd
    from transformer_lens import patching

    device = next(bridge.parameters()).device
    results = []
    for original_ids, modified_ids, positions in pairs:
        original = torch.tensor([original_ids], device=device)
        modified = torch.tensor([modified_ids], device=device)
        _, cache = bridge.run_with_cache(
            modified, names_filter=lambda name: name.endswith("resid_post")
        )
        patch_indices = pd.MultiIndex.from_product([range(bridge.cfg.n_layers), positions])
        patched_entropies = patching.generic_activation_patch(
            bridge,
            original,
            cache,
            patching_metric=lambda logits: _compute_entropy(logits[0, -1]),
            patch_setter=patching.layer_pos_patch_setter,
            activation_name="resid_post",
            index_df=patch_indices.to_frame(index=False, name=["layer", "pos"]),
        )
        delta_k = _compute_entropy(bridge(original)[0, -1]) - patched_entropies
        results.append(delta_k.view(bridge.cfg.n_layers, -1))
    return results


@torch.no_grad()
def patch_with_nnsight(model: Any, pairs: Sequence[TokenizedPair]) -> list[Tensor]:
    """Return each pair's delta_k as [layer, position].

    A layer's patches run as one batch, with fused attention and only the last position's logits.
    """
    base_model = getattr(model, model.base_model_prefix)
    blocks = base_model.h if hasattr(base_model, "h") else base_model.layers
    trace = partial(model.trace, logits_to_keep=1, use_cache=False)
    device = next(model.parameters()).device
    results = []
    for original_ids, modified_ids, positions in pairs:
        original = torch.tensor([original_ids], device=device)
        modified = torch.tensor([modified_ids], device=device)
        source_activations = []
        entropies = []
        with trace(modified):
            source_activations.extend([block.output[0, positions] for block in blocks])
        with trace(original):
            entropies.append(_compute_entropy(model.output.logits[:, -1]))
        for block, activations in zip(blocks, source_activations, strict=True):
            with trace(original.expand(len(positions), -1)):
                block.output[range(len(positions)), positions] = activations
                entropies.append(_compute_entropy(model.output.logits[:, -1]))
        results.append(entropies[0] - torch.stack(entropies[1:]))
    return results


@torch.no_grad()
def compute_k_with_transformers(model: Any, pairs: Sequence[TokenizedPair]) -> list[Tensor]:
    """Return each pair's K at its (original, modified) positions, from length-sorted batches."""
    sorted_indices = sorted(range(len(pairs)), key=lambda index: len(pairs[index][0]))
    k_by_index = {}
    for indices in batched(sorted_indices, _BATCH_SIZE // 2, strict=False):
        texts = [ids for index in indices for ids in pairs[index][:2]]
        logits = model(_pad_batch(texts, model.device), use_cache=False).logits
        for row, index in enumerate(indices):
            original_ids, modified_ids, position_pairs = pairs[index]
            original_positions, modified_positions = map(list, zip(*position_pairs, strict=True))
            original_logits = logits[2 * row, : len(original_ids)][original_positions]
            modified_logits = logits[2 * row + 1, : len(modified_ids)][modified_positions]
            k_by_index[index] = (
                math.log(2) + _compute_entropy(original_logits) - _compute_entropy(modified_logits)
            )
    return [k_by_index[index] for index in range(len(pairs))]


def score_pairs_with_minicons(scorer: Any, pairs: Sequence[tuple[str, str]]) -> list[Tensor]:
    """Return 1 for each (good, bad) pair whose good sentence is likelier, 0.5 for a tie, else 0."""

    def compute_log_probabilities(sentences: Sequence[str]) -> Tensor:
        totals = []
        for batch in batched(sentences, _BATCH_SIZE, strict=False):
            totals += scorer.sequence_score(
                list(batch), reduction=lambda scores: scores.sum(0).item(), bos_token=True
            )
        return torch.tensor(totals)

    good, bad = map(compute_log_probabilities, zip(*pairs, strict=True))
    return [(1 + (good - bad).sign()) / 2]


@torch.no_grad()
def compute_nll_with_transformers(
    model: Any, sequences: Sequence[ScoredSequence], batch_size: int = 8
) -> list[Tensor]:
    """Return each row's total negative log-likelihood, from length-sorted batches."""
    sorted_sequences = sorted(sequences, key=lambda sequence: len(sequence[1]))
    row_count = sequences[-1][0] + 1
    nll = torch.zeros(row_count, dtype=torch.float64, device=model.device)
    for batch in batched(sorted_sequences, batch_size, strict=False):
        row_indices, texts, target_starts = zip(*batch, strict=True)
        ids = _pad_batch(texts, model.device, _IGNORE_INDEX)
        logits = model(ids.clamp(min=0), use_cache=False).logits.flatten(0, 1).float()
        positions = torch.arange(ids.shape[1], device=ids.device)
        is_prompt = positions < ids.new_tensor(target_starts)[:, None]
        labels = ids.masked_fill(is_prompt, _IGNORE_INDEX).roll(-1, dims=1).flatten()
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        nll.index_add_(0, ids.new_tensor(row_indices), losses.view(len(batch), -1).double().sum(1))
    return [nll]


def generate_with_transformers(
    model: Any, prompt: TokenIds, max_new_tokens: int, draft_token_count: int | None
) -> list[Tensor]:
    """Return the greedy continuation's ids. A `draft_token_count` enables prompt lookup."""
    ids = torch.tensor([prompt], device=model.device)
    output_ids = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        prompt_lookup_num_tokens=draft_token_count,
        do_sample=False,
        pad_token_id=0,
    )
    return [output_ids[0, len(prompt) :]]


def prepare_forward_passes(peer_models: Sequence[PeerModel], ids: TokenIds) -> Callable[[], Any]:
    """Load the models, and return a function that runs each over `ids` in rows of 128 tokens."""
    models = [peer_model.load_model() for peer_model in peer_models]
    rows = torch.tensor(ids[: len(ids) // 128 * 128], device=models[0].device).view(-1, 128)

    def run_forward_passes() -> list[Tensor]:
        for model in models:
            for batch in rows.split(8):
                model(batch, use_cache=False)
        return []

    return run_forward_passes


def prepare_merge_loop(
    model_pairs: Sequence[Sequence[str]],
    methods: Sequence[str],
    texts: Sequence[ScoredSequence],
    minimal_pair_sentences: Sequence[ScoredSequence],
    output_directory: Path,
) -> Callable[[], Any]:
    """Return a function that merges and saves each pair by each method, and scores the result."""
    import interp_audit as ia

    def evaluate_merge(model_pair: Sequence[str], method: str) -> tuple[float, float]:
        """Return the merged model's loss per token and its minimal-pair accuracy."""
        ia.merge(model_pair, method=method, out=output_directory, force=True)
        model = PeerModel(str(output_directory), "float32").load_model()
        [text_nll] = compute_nll_with_transformers(model, texts, _BATCH_SIZE)
        [sentence_nll] = compute_nll_with_transformers(model, minimal_pair_sentences, _BATCH_SIZE)
        target_count = sum(len(ids) - target_start for _, ids, target_start in texts)
        margins = sentence_nll[1::2] - sentence_nll[::2]  # good and bad sentences alternate
        return text_nll.sum().item() / target_count, (1 + margins.sign()).mean().item() / 2

    ia.HookedTransformer.from_pretrained(model_pairs[0][0])  # so that its imports are not timed
    return lambda: [evaluate_merge(pair, method) for pair in model_pairs for method in methods]
