"""Sample packed sequences from a model's own distribution, in large batches."""

from collections.abc import Collection

import torch
from torch import Tensor

from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.engine.kv_cache import KVCacheDecoder, compute_max_row_count
from interp_audit.hooks.engine.oom_retry import retry_on_oom, rewind_progress_on_oom
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.models.device_profile import get_device_profile
from interp_audit.progress import ProgressCallback


@retry_on_oom
def sample_sequences_from_model(
    engine: Engine,
    start_id: int,
    end_ids: Collection[int],
    shape: tuple[int, int],
    seed: int,
    progress_callback: ProgressCallback = lambda token_count: None,
) -> PackedSequences:
    """Sample tokens of `shape` [rows, length] at temperature 1, each row from `start_id`.

    A document ends at one of `end_ids`. The next one starts in the same row, and does not attend
    to the earlier ones.
    """
    network = engine.network
    # One variate per token, drawn up front, so that the samples do not depend on the batch size.
    variates = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    profile = get_device_profile(network.embedding.device)
    batch_size = compute_max_row_count(network, shape[1], profile.sampling_row_count)
    with rewind_progress_on_oom(progress_callback) as report_progress:
        return PackedSequences.concatenate(
            _sample_batch(engine, start_id, end_ids, batch, report_progress)
            for batch in variates.split(batch_size)
        )


def _sample_batch(
    engine: Engine,
    start_id: int,
    end_ids: Collection[int],
    variates: Tensor,
    progress_callback: ProgressCallback,
) -> PackedSequences:
    """Sample one token for each of the uniform `variates` [rows, length], after column 0."""
    row_count, length = variates.shape
    boundary_ids = torch.tensor([start_id, *end_ids])
    decoder = KVCacheDecoder(engine, [(start_id,)] * row_count, length)
    positions = torch.zeros(variates.shape, dtype=torch.long)
    for column in range(1, length):
        hidden_states = decoder.compute_hidden_states()[:, 0]
        tokens = engine.unembed(hidden_states, _sample_by_inverse_cdf, variates[:, column]).cpu()
        is_boundary = torch.isin(tokens, boundary_ids)
        decoder.append_tokens(tokens.masked_fill(is_boundary, start_id).tolist())
        decoder.padding_lengths[is_boundary] = column  # masks the earlier documents
        positions[:, column] = column - decoder.padding_lengths
        progress_callback(row_count)
    progress_callback(row_count)  # for column 0
    return PackedSequences(decoder.tokens, positions)


def _sample_by_inverse_cdf(log_probs: Tensor, variates: Tensor) -> Tensor:
    """Map the uniform `variates` [rows] to token ids. Overwrites `log_probs` [rows, d_vocab]."""
    cdf = log_probs.exp_().cumsum_(-1)
    return torch.searchsorted(cdf, (variates * cdf[:, -1])[:, None].to(cdf))[:, 0]
