"""Calibration and validation sequences: sampled from the parents, unless the user gives text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from interp_audit.data.row_types import Example
from interp_audit.errors import InputError
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.hooks.interventions import Tokens
from interp_audit.inference.sampling import sample_sequences_from_model
from interp_audit.inference.sequences import tokenize_examples
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights, flatten_weights
from interp_audit.progress import show_progress
from interp_audit.records import compute_fingerprint

VALIDATION_TOKEN_COUNT = 4096
STATISTICS_TOKEN_COUNT = 16384
_MIN_TOKEN_COUNT = 256

# These values determine the sampling seeds: changing one changes every seeded merge.
STATISTICS_PURPOSE = "statistics"
TRAINING_PURPOSE = "training"
REGRESSION_PURPOSE = "regression"
_SEED_COMPONENT = "up"  # the signs of a corner of this first-layer matrix identify a parent


@dataclass
class Parent:
    """A model to merge. Merges that share its `sample_cache` sample from it only once."""

    model: LazyCheckpoint
    weights: ModelWeights
    sample_cache: dict[object, PackedSequences]

    @classmethod
    def from_checkpoint(
        cls,
        model: LazyCheckpoint,
        functional_model: FunctionalModel,
        sample_cache: dict[object, PackedSequences],
    ) -> Parent:
        """Load the weights of `model` for `functional_model`, and reject non-finite ones."""
        weights = functional_model.load_weights(model)
        if not all(tensor.sum().isfinite() for tensor in flatten_weights(weights)):
            raise InputError(f"{model.name} has weights that are not finite.")
        return cls(model, weights, sample_cache)

    @property
    def start_token_id(self) -> int:
        return self.model.wrap_tokenizer().start_id

    def sample_sequences(
        self, functional_model: FunctionalModel, purpose: str, shape: tuple[int, int], seed: int
    ) -> PackedSequences:
        """Return cached samples from this parent. `shape` is (row count, context length)."""
        key = (purpose, *shape, seed)
        if key not in self.sample_cache:
            sampling_seed = self._derive_sampling_seed(purpose, seed)
            with show_progress(f"Sampling from {self.model.name}", math.prod(shape)) as advance:
                engine = functional_model.create_engine(self.weights)
                tokenizer = self.model.wrap_tokenizer()
                end_ids = tokenizer.get_end_ids(self.model.generation_config)
                self.sample_cache[key] = sample_sequences_from_model(
                    engine, tokenizer.start_id, end_ids, shape, sampling_seed, advance
                )
        return self.sample_cache[key]

    def _derive_sampling_seed(self, purpose: str, seed: int) -> int:
        """Hash the weights with `seed`, so that parents' samples differ whatever their order."""
        signs = (self.weights[0][_SEED_COMPONENT].weight[:8, :32] > 0).tolist()
        return int(compute_fingerprint([signs, purpose, seed])[:15], 16)


class _Split(NamedTuple):
    train: PackedSequences
    validation: PackedSequences


class Calibration:
    """Provides sequences to fit a merge on, and a validation set that is never fitted on."""

    def __init__(
        self,
        functional_model: FunctionalModel,
        parents: Sequence[Parent],
        documents: Sequence[Tokens] | None,
        context_length: int,
        seed: int,
        token_count: int | None = None,
    ) -> None:
        """Use `documents`, or else samples. `token_count` overrides what each step requests."""
        self._functional_model = functional_model
        self._parents = parents
        self._context_length = context_length
        self._seed = seed
        self._token_count = token_count
        self._document_split = (
            None if documents is None else _split_train_validation(documents, context_length, seed)
        )
        self.used_token_count = 0  # the largest number of distinct tokens that a step was fitted on

    @cached_property
    def _statistics_split(self) -> _Split:
        """The statistics and validation sequences, sampled in one batch since decoding is slow."""
        token_count = self._token_count or STATISTICS_TOKEN_COUNT
        if self._document_split:
            train, validation = self._document_split
            return _Split(train.take_tokens(token_count), validation)
        row_count = len(self._parents) * self._count_rows_per_parent(VALIDATION_TOKEN_COUNT)
        total_token_count = token_count + row_count * self._context_length
        sequences = self._sample_from_parents(STATISTICS_PURPOSE, total_token_count)
        return _Split(train=sequences[row_count:], validation=sequences[:row_count])

    @property
    def validation_sequences(self) -> PackedSequences:
        return self._statistics_split.validation.to(self._functional_model.device)

    def get_statistics_sequences(self) -> PackedSequences:
        """Return the sequences on which activation statistics are collected."""
        return self._record_usage(self._statistics_split.train)

    def get_sequences(self, purpose: str, token_count: int) -> PackedSequences:
        """Return up to `token_count` tokens of the documents, or without documents, of samples."""
        token_count = self._token_count or token_count
        if self._document_split:
            return self._record_usage(self._document_split.train.take_tokens(token_count))
        return self.sample_sequences(purpose, token_count)

    def sample_sequences(self, purpose: str, token_count: int) -> PackedSequences:
        """Return at least `token_count` tokens that are sampled from the parents."""
        return self._record_usage(self._sample_from_parents(purpose, token_count))

    def _record_usage(self, sequences: PackedSequences) -> PackedSequences:
        """Update `used_token_count`, and return `sequences` on the model's device."""
        self.used_token_count = max(self.used_token_count, sequences.token_count)
        return sequences.to(self._functional_model.device)

    def _count_rows_per_parent(self, token_count: int) -> int:
        return math.ceil(token_count / (self._context_length * len(self._parents)))

    def _sample_from_parents(self, purpose: str, token_count: int) -> PackedSequences:
        """Sample equally many rows from each parent, and interleave them."""
        row_count = self._count_rows_per_parent(token_count)
        shape = (row_count, self._context_length)
        samples = [
            parent.sample_sequences(self._functional_model, purpose, shape, self._seed)
            for parent in self._parents
        ]
        interleaved_order = torch.arange(len(samples) * row_count).view(-1, row_count).T.flatten()
        return PackedSequences.concatenate(samples)[interleaved_order]


def tokenize_into_windows(
    examples: Sequence[Example], model: LazyCheckpoint, context_length: int
) -> list[Tokens]:
    """Tokenize `examples`, prompts included, into windows that each begin with the start token."""
    stride = context_length - 1
    return [
        (sequence.ids[0], *sequence.ids[start : start + stride])
        for sequence in tokenize_examples(examples, model.wrap_tokenizer())
        for start in range(1, len(sequence.ids), stride)
    ]


def _split_train_validation(documents: Sequence[Tokens], context_length: int, seed: int) -> _Split:
    """Deduplicate and pack `documents`, reserving up to an eighth of the tokens for validation.

    They are shuffled, so that any prefix of the training sequences is a random sample.
    """
    unique_documents = list(dict.fromkeys(documents))
    token_count = sum(map(len, unique_documents))
    if token_count < _MIN_TOKEN_COUNT or len(unique_documents) < 2:
        raise InputError(
            f"The calibration text has only {token_count:,} tokens after deduplication. Provide "
            "several thousand, or omit `calibration` to sample from the parents."
        )
    order = torch.randperm(len(unique_documents), generator=torch.Generator().manual_seed(seed))
    shuffled = [unique_documents[index] for index in order.tolist()]
    cumulative_lengths = torch.tensor(list(map(len, shuffled))).cumsum(0)
    max_validation_tokens = min(VALIDATION_TOKEN_COUNT, token_count // 8)
    validation_count = max(1, int((cumulative_lengths <= max_validation_tokens).sum()))
    return _Split(
        train=PackedSequences.from_documents(shuffled[validation_count:], context_length),
        validation=PackedSequences.from_documents(shuffled[:validation_count], context_length),
    )
