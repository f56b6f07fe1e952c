"""Pack documents into rows of equal length, with a mask that prevents attention between them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

import torch
from torch import Tensor

from interp_audit.hooks.engine.oom_retry import scale_batch_size
from interp_audit.hooks.interventions import Tokens
from interp_audit.models.device_profile import get_device_profile


@dataclass(frozen=True)
class PackedSequences:
    """Token ids and position ids, both [rows, length]. A document starts at each position 0."""

    tokens: Tensor
    positions: Tensor

    @classmethod
    def from_documents(cls, documents: Sequence[Tokens], length: int) -> PackedSequences:
        """Concatenate `documents`, which each begin with a start token, into rows of `length`.

        A document that overflows a row continues in the next one, after another start token. The
        last row is completed by repeating the first documents.
        """
        tokens: list[int] = []
        positions: list[int] = []
        for index, document in enumerate(cycle(documents)):
            start_id, *remaining = document
            while remaining:
                column = len(tokens) % length
                if index >= len(documents) and column == 0:
                    return cls(
                        tokens=torch.tensor(tokens).view(-1, length),
                        positions=torch.tensor(positions).view(-1, length),
                    )
                segment = remaining[: length - column - 1]
                tokens += [start_id, *segment]
                positions += range(1 + len(segment))
                remaining = remaining[len(segment) :]
        raise ValueError("`documents` is empty.")

    @classmethod
    def from_padded_documents(cls, documents: Sequence[Tokens], length: int) -> PackedSequences:
        """Put each document in a separate row, right-padded to `length` with its start token."""
        tokens = [
            list(document) + [document[0]] * (length - len(document)) for document in documents
        ]
        document_lengths = torch.tensor([len(document) for document in documents])
        columns = torch.arange(length)
        positions = torch.where(columns < document_lengths[:, None], columns, 0)
        return cls(torch.tensor(tokens), positions)

    @classmethod
    def concatenate(cls, parts: Iterable[PackedSequences]) -> PackedSequences:
        """Concatenate the rows of `parts`, which must have the same row length."""
        tokens, positions = zip(*((part.tokens, part.positions) for part in parts), strict=True)
        return cls(torch.cat(tokens), torch.cat(positions))

    @property
    def token_count(self) -> int:
        return self.tokens.numel()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> PackedSequences:
        return PackedSequences(self.tokens[rows], self.positions[rows])

    def take_tokens(self, token_count: int) -> PackedSequences:
        """Return the shortest prefix of the rows that has `token_count` tokens, or all rows."""
        return self[: math.ceil(token_count / self.tokens.shape[1])]

    def split_documents(self) -> list[list[int]]:
        """Return the token ids of each document, including its start token."""
        starts = self.positions.flatten().eq(0).nonzero()[:, 0].tolist()
        tokens = self.tokens.flatten().tolist()
        return [tokens[start:end] for start, end in pairwise([*starts, self.token_count])]

    def to(self, device: torch.device) -> PackedSequences:
        return PackedSequences(self.tokens.to(device), self.positions.to(device))

    def iterate_batches(self) -> Iterator[PackedSequences]:
        """Yield consecutive batches of rows, sized for the device and for any OOM retry."""
        batch_token_count = get_device_profile(self.tokens.device).packed_batch_token_count
        row_count = scale_batch_size(batch_token_count // self.tokens.shape[1])
        return (self[start : start + row_count] for start in range(0, len(self), row_count))

    def build_attention_mask(self, window: int | None) -> Tensor:
        """Return a causal mask [rows, queries, keys] within each document and sliding `window`."""
        columns = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        distance = columns[:, None] - columns
        max_distance = self.positions if window is None else self.positions.clamp(max=window - 1)
        return (distance >= 0) & (distance <= max_distance[:, :, None])
