"""Read and tokenize the training and validation sets of a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from interp_audit.controllers.serialization import FitSettings
from interp_audit.data.row_types import Document, Example
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Dataset
from interp_audit.data.sources import Source
from interp_audit.data.splits import MissingSplitError, get_mbpp_split
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.sequences import TokenSequence, tokenize_examples

_MBPP_VALIDATION_ROW_COUNT = 24  # about as many tokens as the validation set of other sources
_DEFAULT_WINDOW_LENGTH = 512  # in tokens, for long documents; the memory of a step grows with it


@dataclass(frozen=True)
class TrainingData:
    """A training set and a validation set. If the latter is None, it is split off the former."""

    train: Dataset
    validation: Dataset | None

    @property
    def validation_examples(self) -> list[Example]:
        return self.validation.examples if self.validation else []

    @property
    def notes(self) -> list[str]:
        return self.train.notes + (self.validation.notes if self.validation else [])


def read_training_data(
    train: Source, validation: Source | None, n: int | None, column: ColumnNames
) -> TrainingData:
    """Read the first `n` rows of `train`, and `validation`, which defaults to MBPP's for MBPP."""
    if isinstance(train, Iterator):
        train = list(train)  # it may be read twice
    train_set = Dataset.from_source(train, "train", n, column)
    if validation is not None:
        return TrainingData(train_set, Dataset.from_source(validation, "validation", None, column))
    is_mbpp = train_set.split and all(map(get_mbpp_split, train_set.rows))
    if is_mbpp and train_set.split != "validation":
        return TrainingData(train_set, _read_mbpp_validation_set(train, column))
    return TrainingData(train_set, None)


def _read_mbpp_validation_set(source: Source, column: ColumnNames) -> Dataset | None:
    """Return the first rows of the validation split of `source`, or None if it has none."""
    try:
        dataset = Dataset.from_source(source, "validation", _MBPP_VALIDATION_ROW_COUNT, column)
    except MissingSplitError:
        return None
    return dataset if dataset.split == "validation" else None


def tokenize_training_examples(
    model: HookedTransformer, examples: Sequence[Example], settings: FitSettings
) -> list[TokenSequence]:
    """Tokenize `examples`, splitting long documents into windows of `settings.context` tokens."""
    context_length = settings.context
    if not context_length and all(isinstance(example, Document) for example in examples):
        context_length = min(_DEFAULT_WINDOW_LENGTH, model.tokens.context_length)
    return tokenize_examples(examples, model.tokens, context_length)
