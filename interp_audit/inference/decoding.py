"""Autoregressive decoding: batched for several prompts, and speculative for a single prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched, cycle, islice

import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.engine.kv_cache import KVCacheDecoder, compute_max_row_count
from interp_audit.hooks.engine.oom_retry import retry_on_oom, rewind_progress_on_oom
from interp_audit.hooks.interventions import Tokens
from interp_audit.progress import ProgressCallback

_MAX_BATCH_SIZE = 64
_MIN_MATCH_LENGTH = 2
_MAX_MATCH_LENGTH = 8  # gives a draft of 15 tokens
# Removing finished rows copies the KV cache, so it waits until only this fraction is active.
_COMPACTION_THRESHOLD = 0.75

StopCondition = Callable[[list[int]], bool]  # takes the tokens generated so far


@dataclass(frozen=True)
class Sampler:
    """Selects next tokens: greedily at temperature 0, and else by nucleus (top-p) sampling."""

    temperature: float = 0
    top_p: float = 1
    generator: torch.Generator | None = None

    def __call__(self, log_probs: Tensor) -> Tensor:
        """Select one token id for each row of `log_probs` [rows, d_vocab]."""
        if not self.temperature:
            return log_probs.argmax(-1)
        logits = (log_probs - log_probs.amax(-1, keepdim=True)).double().cpu()
        probabilities, token_ids = (logits / self.temperature).softmax(-1).sort(descending=True)
        probabilities[probabilities.cumsum(-1) - probabilities >= self.top_p] = 0
        return token_ids.gather(-1, probabilities.multinomial(1, generator=self.generator))[:, 0]

    def fork(self, count: int) -> list[Sampler]:
        """Return `count` samplers with independent generators, without advancing `generator`.

        The first starts from the state of `generator`.
        """
        if self.generator is None:
            return [self] * count
        seeds = torch.randint(2**32, (count - 1,), generator=self.generator.clone_state()).tolist()
        generators = [self.generator.clone_state()]
        generators += [torch.Generator().manual_seed(seed) for seed in seeds]
        return [replace(self, generator=generator) for generator in generators]


@retry_on_oom
def generate_tokens(
    engine: Engine,
    prompts: Sequence[Tokens],
    max_new_tokens: int,
    is_finished: StopCondition,
    sampler: Sampler,
    progress_callback: ProgressCallback = lambda token_count: None,
) -> list[list[int]]:
    """Return the new tokens for each of `prompts`.

    A prompt's decoding stops when `is_finished`, at `max_new_tokens`, or at the context length.
    """
    network = engine.network
    token_limits = [min(max_new_tokens, network.cfg.n_ctx - len(prompt)) for prompt in prompts]
    if min(token_limits) < 1:
        raise InputError(
            f"A prompt fills the context of {network.name} ({network.cfg.n_ctx:,} tokens), so no "
            "token can be generated. Shorten it."
        )
    # Each attempt forks one generator per prompt, so retries and batch sizes change no sample.
    samplers = sampler.fork(len(prompts))
    with rewind_progress_on_oom(progress_callback) as report_progress:
        if len(prompts) == 1 and not network.has_user_modifications:
            new_tokens = _decode_speculatively(
                engine, prompts[0], token_limits[0], is_finished, samplers[0], report_progress
            )
            return [new_tokens]
        return _decode_in_batches(
            engine, prompts, token_limits, is_finished, samplers, report_progress
        )


def _decode_in_batches(
    engine: Engine,
    prompts: Sequence[Tokens],
    token_limits: Sequence[int],
    is_finished: StopCondition,
    samplers: Sequence[Sampler],
    progress_callback: ProgressCallback,
) -> list[list[int]]:
    """Decode `prompts` in batches of similar length, each with its own limit and sampler."""
    network = engine.network
    new_tokens: list[list[int]] = [[] for _ in prompts]
    indices_by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    max_length = min(max(map(len, prompts)) + max(token_limits), 2 * network.cfg.n_ctx)
    batch_size = compute_max_row_count(network, max_length, _MAX_BATCH_SIZE)
    for batch in batched(indices_by_length, batch_size, strict=False):
        cached_indices = list(batch)  # the prompts that have a row in the KV cache
        active_indices = list(batch)  # those of them that are not finished
        decoder = KVCacheDecoder(
            engine, [prompts[index] for index in batch], max(token_limits[index] for index in batch)
        )
        while active_indices:
            hidden_states = decoder.compute_hidden_states()[:, 0]
            row_samplers = [samplers[index] for index in cached_indices]
            tokens = _select_tokens(engine, hidden_states, row_samplers)
            for index, token in zip(cached_indices, tokens, strict=True):
                if index in active_indices:
                    new_tokens[index].append(token)
            progress_callback(len(active_indices))
            active_indices = [
                index
                for index in active_indices
                if len(new_tokens[index]) < token_limits[index]
                and not is_finished(new_tokens[index])
            ]
            decoder.append_tokens(tokens)
            if 0 < len(active_indices) <= _COMPACTION_THRESHOLD * len(cached_indices):
                decoder.select_rows([cached_indices.index(index) for index in active_indices])
                cached_indices = active_indices
    return new_tokens


def _select_tokens(engine: Engine, hidden_states: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """Select the next token for each row of `hidden_states` with that row's sampler."""
    if not samplers[0].temperature:
        return engine.unembed(hidden_states, samplers[0]).tolist()
    # `unembed` may call its readout again after running out of memory, so sample outside it.
    log_probs = engine.unembed(hidden_states, lambda values: values)
    return [int(sampler(row[None])) for sampler, row in zip(samplers, log_probs, strict=True)]


def _decode_speculatively(
    engine: Engine,
    prompt: Tokens,
    max_new_tokens: int,
    is_finished: StopCondition,
    sampler: Sampler,
    progress_callback: ProgressCallback,
) -> list[int]:
    """Decode one `prompt`, verifying a few draft tokens in each forward pass.

    A pass over one row is bound by memory bandwidth, so the draft costs almost nothing. It cannot
    change the output: `sampler` selects every token from the model's own prediction.
    """
    decoder = KVCacheDecoder(engine, [prompt], max_new_tokens)
    new_tokens: list[int] = []
    while True:
        max_draft_length = max_new_tokens - len(new_tokens) - 1
        draft = propose_draft_tokens([*prompt, *new_tokens])[:max_draft_length]
        for draft_token in draft:
            decoder.append_tokens([draft_token])
        hidden_states = decoder.compute_hidden_states(1 + len(draft))[0]
        predictions = engine.unembed(hidden_states, lambda values: values)
        for log_probs, expected_token in zip(predictions, [*draft, None], strict=True):
            new_tokens.append(int(sampler(log_probs[None])))
            progress_callback(1)
            if len(new_tokens) == max_new_tokens or is_finished(new_tokens):
                return new_tokens
            if new_tokens[-1] != expected_token:
                break
        decoder.truncate_cache(len(prompt) + len(new_tokens) - 1)
        decoder.append_tokens(new_tokens[-1:])


def propose_draft_tokens(tokens: list[int]) -> list[int]:
    """Draft the next tokens by prompt lookup: copy what followed the longest repeated suffix.

    If a suffix of n `tokens` occurs earlier, the draft has 2n − 1 tokens, from its latest match.
    """
    match_ends = list(range(len(tokens) - 1))
    match_length = 0
    while match_length < _MAX_MATCH_LENGTH:
        longer_match_ends = [
            end
            for end in match_ends
            if end >= match_length and tokens[end - match_length] == tokens[-1 - match_length]
        ]
        if not longer_match_ends:
            break
        match_ends = longer_match_ends
        match_length += 1
    if match_length < _MIN_MATCH_LENGTH:
        return []
    return list(islice(cycle(tokens[match_ends[-1] + 1 :]), 2 * match_length - 1))
