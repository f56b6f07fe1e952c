"""Incremental decoding with a KV cache. Attached `Scale` interventions apply to every token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.engine.oom_retry import scale_batch_size
from interp_audit.hooks.interventions import Run, Tokens
from interp_audit.models.devices import get_free_memory

_PREFILL_CHUNK_SIZE = 2048  # tokens per forward pass, summed over the rows


def compute_max_row_count(network: BridgeAdapter, length: int, max_row_count: int) -> int:
    """Return how many rows of `length` tokens have a KV cache within a quarter of free memory.

    The result is between 1 and `max_row_count`, and is reduced during an OOM retry.
    """
    cfg = network.cfg
    n_kv_heads = cfg.n_key_value_heads or cfg.n_heads
    elements_per_row = 2 * cfg.n_layers * n_kv_heads * cfg.d_head * length
    bytes_per_row = elements_per_row * network.embedding.element_size()
    free_bytes = sum(map(get_free_memory, network.devices))
    return scale_batch_size(min(max_row_count, free_bytes // (4 * bytes_per_row)))


class KVCacheDecoder:
    """A batch of growing sequences. They are left-padded, so new tokens share a column."""

    def __init__(self, engine: Engine, prompts: Sequence[Tokens], max_new_tokens: int) -> None:
        self.engine = engine
        self.network = engine.network
        rows = [torch.tensor(prompt) for prompt in prompts]
        self.tokens = pad_sequence(rows, batch_first=True, padding_side="left")
        self.padding_lengths = self.tokens.shape[1] - torch.tensor(list(map(len, prompts)))
        # User hooks may depend on positions, so with them every step recomputes full sequences.
        self.is_cache_disabled = self.network.has_user_modifications
        self.cached_length = 0  # columns of `tokens` whose keys and values are cached
        self.blocks = [
            self.network.create_block(layer) for layer in range(self.network.cfg.n_layers)
        ]
        # Each layer's keys and values, preallocated as [2, rows, heads, capacity, d_head].
        self.caches: dict[int, Tensor] = {}
        self.capacity = self.tokens.shape[1] + max_new_tokens

    def append_tokens(self, tokens: list[int]) -> None:
        """Append one token to each row."""
        self.tokens = torch.cat([self.tokens, torch.tensor(tokens)[:, None]], 1)

    def truncate_cache(self, length: int) -> None:
        """Discard the tokens and cache entries after the first `length` columns."""
        self.tokens = self.tokens[:, :length]
        self.cached_length = min(self.cached_length, length)

    def select_rows(self, rows: list[int]) -> None:
        """Discard the tokens and cache entries of all rows whose index is not in `rows`."""
        self.tokens = self.tokens[rows]
        self.padding_lengths = self.padding_lengths[rows]
        for layer, cache in self.caches.items():
            self.caches[layer] = cache[:, rows]

    @torch.no_grad()
    def compute_hidden_states(self, position_count: int = 1) -> Tensor:
        """Run the uncached tokens, and return the last block's output at the last positions.

        The result is [rows, position_count, d_model].
        """
        if self.is_cache_disabled:
            rows = zip(self.tokens.tolist(), self.padding_lengths.tolist(), strict=True)
            read = tuple(range(-position_count, 0))
            runs = (Run(row[start:][: self.network.cfg.n_ctx], read) for row, start in rows)
            return self.engine.capture(runs).unflatten(0, (-1, position_count))
        new_columns = torch.arange(self.cached_length, self.tokens.shape[1])
        outputs = []
        for columns in new_columns.split(scale_batch_size(_PREFILL_CHUNK_SIZE // len(self.tokens))):
            outputs.append(self._run_columns(columns)[:, -position_count:].clone())
            self.cached_length += len(columns)
        return torch.cat(outputs, 1)[:, -position_count:]

    def _run_columns(self, columns: Tensor) -> Tensor:
        """Run the next `columns`, cache their keys and values, and return the residual stream."""
        network = self.network
        device = network.embedding.device
        windows = network.sliding_windows
        # Only padding and finished rows, whose outputs are unused, can be outside the context.
        positions = (columns - self.padding_lengths[:, None]).clamp(0, network.cfg.n_ctx - 1)
        residual, rotary = network.embed(self.tokens[:, columns].to(device), positions.to(device))
        masks = {window: self._build_mask(columns, window).to(device) for window in set(windows)}
        start = self.cached_length
        end = start + len(columns)
        for layer, (block, window) in enumerate(zip(self.blocks, windows, strict=True)):
            residual = residual.to(block.weights["q"].weight.device)
            residual, (q, k, v) = block.project_qkv(residual, rotary)
            if layer not in self.caches:
                row_count, _, n_kv_heads, d_head = k.shape
                self.caches[layer] = k.new_empty(2, row_count, n_kv_heads, self.capacity, d_head)
            keys, values = self.caches[layer].transpose(2, 3)[:, :, :end]
            keys[:, start:] = k
            values[:, start:] = v
            head_outputs = block.attend(q, keys, values, masks[window].to(q.device))
            residual = block.apply_output_and_mlp(residual, head_outputs)
        return residual

    def _build_mask(self, columns: Tensor, window: int | None) -> Tensor:
        """Return the causal mask [rows, columns, keys]. A padding token attends only to itself."""
        key_columns = torch.arange(int(columns[-1]) + 1)
        distance = columns[:, None] - key_columns
        is_in_window = (distance >= 0) & (distance < (window or len(key_columns)))
        is_token = key_columns >= self.padding_lengths[:, None, None]
        return (is_in_window & is_token) | (distance == 0)
