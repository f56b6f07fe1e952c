"""Compute logits from normalized hidden states, in at least float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from interp_audit.hooks.kernels import apply_precise_linear
from interp_audit.models.dtypes import get_compute_dtype, is_half_precision
from interp_audit.models.weight_mapping import WeightAndBias

# On the entire vocabulary, MKL reaches only two thirds of its throughput on slices of this size.
_CPU_VOCABULARY_SLICE_SIZE = 512
_MIN_ROWS_FOR_SLICING = 128
_MIN_VOCABULARY_FOR_SLICING = 8192


class LMHead:
    """The logits of `hidden_states` [rows, d_model], up to one additive constant."""

    def __init__(
        self, hidden_states: Tensor, unembedding: WeightAndBias, softcap: float | None
    ) -> None:
        self.hidden_states = hidden_states
        self.weight, self._bias = unembedding
        self.softcap = softcap
        can_center = softcap is None and not is_half_precision(hidden_states.dtype)
        if can_center and len(hidden_states) > 1:
            # Pythia's logits share an offset near 1,000, which causes rounding error in long sums.
            # Moving the mean hidden state's logits into a centered bias leaves only small terms.
            mean = hidden_states.detach().mean(0, keepdim=True)
            [mean_logits] = apply_precise_linear(mean, self.weight, self._bias)
            self.hidden_states = hidden_states - mean
            self._bias = mean_logits - mean_logits.detach().mean()

    def compute_tile(self, hidden_states: Tensor, vocabulary_slice: slice = slice(None)) -> Tensor:
        """Return the logits in `vocabulary_slice` for some rows of `self.hidden_states`."""
        bias = None if self._bias is None else self._bias[vocabulary_slice]
        logits = apply_precise_linear(hidden_states, self.weight[vocabulary_slice], bias)
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def iterate_chunks(self, row_count: int) -> Iterator[Tensor]:
        """Yield the logits as [row_count, d_vocab] chunks, which may share one buffer."""
        d_vocab = len(self.weight)
        needs_grad = torch.is_grad_enabled() and (
            self.hidden_states.requires_grad or self.weight.requires_grad
        )
        can_slice = (
            not needs_grad and self.hidden_states.is_cpu and d_vocab >= _MIN_VOCABULARY_FOR_SLICING
        )
        buffer = None
        for chunk in self.hidden_states.split(row_count):
            if not can_slice or len(chunk) < _MIN_ROWS_FOR_SLICING:
                yield self.compute_tile(chunk)
                continue
            if buffer is None:
                buffer = chunk.new_empty(len(chunk), d_vocab, dtype=get_compute_dtype(chunk.dtype))
            for start in range(0, d_vocab, _CPU_VOCABULARY_SLICE_SIZE):
                vocabulary_slice = slice(start, start + _CPU_VOCABULARY_SLICE_SIZE)
                buffer[: len(chunk), vocabulary_slice] = self.compute_tile(chunk, vocabulary_slice)
            yield buffer[: len(chunk)]
