"""The pipeline of `eval`: read a dataset, tokenize it, and score every row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from interp_audit.data.row_types import Document
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Dataset, read_concatenated
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.metrics import RowScores, compute_pair_margins, flatten_candidates
from interp_audit.inference.rounding_error import (
    Metrics,
    compute_subsample_losses,
    measure_rounding_noise,
    subsample_evenly,
)
from interp_audit.inference.scored_rows import PREVIEW_LENGTH
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import TokenSequence, tokenize_examples
from interp_audit.progress import show_progress
from interp_audit.records import DataInfo, ModelInfo
from interp_audit.stats import MIN_CLUSTER_COUNT

_SUBSAMPLE_PAIR_COUNT = 32


@dataclass(frozen=True)
class EvaluationData:
    dataset: Dataset
    # If `dataset` is one concatenated token stream, the documents that it consists of.
    documents: list[Document] | None = None

    @classmethod
    def from_source(
        cls,
        source: Source,
        *,
        split: str | None,
        n: int | None,
        column: ColumnNames,
        concatenate: bool,
    ) -> EvaluationData:
        """Read the first `n` rows of `source`, which must have `split` if that is not None."""
        if concatenate:
            data = cls(*read_concatenated(source, split, n, column))
        else:
            data = cls(Dataset.from_source(source, split, n, column))
        if split and data.dataset.split != (None if split == "all" else split):
            raise InputError(f"{data.dataset.source} has no split {split!r}. Omit `split`.")
        return data

    @property
    def is_concatenated(self) -> bool:
        return self.documents is not None

    @property
    def has_candidates(self) -> bool:
        return self.dataset.has_minimal_pairs or self.dataset.has_multiple_choice

    @property
    def info(self) -> DataInfo:
        if self.documents is None:
            return self.dataset.info
        return self.dataset.info.model_copy(update={"n": len(self.documents)})


@dataclass(frozen=True)
class ScoredDataset:
    model: HookedTransformer
    model_info: ModelInfo  # with the attachments and rounding noise at the time of scoring
    data: EvaluationData
    sequences: list[TokenSequence]
    scores: RowScores  # one entry per row, per candidate, or per window of a concatenated stream

    def get_previews(self) -> list[str]:
        """Return the start of the text of each row or window, for data without candidates."""
        if self.data.is_concatenated:
            return [self.model.to_string(window.ids[1:PREVIEW_LENGTH]) for window in self.sequences]
        return [example.preview for example in self.data.dataset.examples]

    def tokenize_source_rows(self) -> list[TokenSequence]:
        """Return sequences whose `row_index` and `text_hash` refer to the rows of the source."""
        if self.data.documents is None:
            return self.sequences
        return tokenize_examples(self.data.documents, self.model.tokens)

    def describe_missing_intervals(self) -> list[str]:
        """Return a note if there are too few rows for bootstrap intervals."""
        if self.data.has_candidates or len(self.scores.nll) >= MIN_CLUSTER_COUNT:
            return []
        unit = "windows" if self.data.is_concatenated else "rows"
        return [f"Confidence intervals need at least {MIN_CLUSTER_COUNT} {unit}."]


def score_dataset(
    model: HookedTransformer, data: EvaluationData, context: int | None
) -> ScoredDataset:
    """Score every row or candidate of `data`, in windows of at most `context` tokens."""
    dataset = data.dataset
    examples = flatten_candidates(dataset.rows) if data.has_candidates else dataset.examples
    sequences = tokenize_examples(examples, model.tokens, context)
    if data.is_concatenated:  # each window becomes a row, which the bootstrap resamples
        sequences = [replace(window, row_index=index) for index, window in enumerate(sequences)]

    def compute_subsample_metrics() -> Metrics:
        if dataset.has_minimal_pairs:
            return _compute_subsample_margins(model, sequences)
        return {"a row's nats/token": compute_subsample_losses(model, sequences)}

    with show_progress(f"Scoring {model.name}", len(sequences)) as progress_callback:
        losses = score_sequences(model.engine, sequences, progress_callback=progress_callback)
        model_info = measure_rounding_noise(model, compute_subsample_metrics)
    scores = RowScores.from_losses(sequences, losses)
    return ScoredDataset(model, model_info, data, sequences, scores)


def _compute_subsample_margins(
    model: HookedTransformer, sequences: Sequence[TokenSequence]
) -> Metrics:
    """Return the margins of evenly spaced minimal pairs. Pair i has the rows 2i and 2i + 1."""
    pair_count = sequences[-1].row_index // 2 + 1
    pair_indices = set(subsample_evenly(range(pair_count), _SUBSAMPLE_PAIR_COUNT))
    subsample = [sequence for sequence in sequences if sequence.row_index // 2 in pair_indices]
    scores = RowScores.from_losses(subsample, score_sequences(model.engine, subsample))
    return {"a pair's margin in nats": compute_pair_margins(scores)}
