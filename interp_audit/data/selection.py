"""The rows that a job selects from a source, with their provenance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp_audit.data.row_types import (
    Completion,
    Document,
    Example,
    MinimalPair,
    MultipleChoice,
    to_fingerprint_values,
)
from interp_audit.data.schemas.matching import MAX_TEXT_LENGTH
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.sources import (
    BUNDLED_FILES,
    Source,
    SourceList,
    get_source_name,
    is_source,
    read_rows,
    read_text_stream,
)
from interp_audit.errors import InputError
from interp_audit.records import DataInfo, compute_fingerprint
from interp_audit.validation import validate_integer

Sources = Source | Sequence[Source]  # one for all models, or one per model

BUNDLED_SAMPLE_NOTE = "The sentences are the bundled sample, which is model-written."
_UNMIXABLE_ROW_TYPES = {MinimalPair: "minimal pairs", MultipleChoice: "multiple choice"}


def to_source_list(argument: Sources | None) -> list[Source]:
    """Normalize `argument` to a list of sources. A list that contains no source is one source."""
    if argument is None:
        return []
    if isinstance(argument, SourceList):
        return list(argument)
    if isinstance(argument, list | tuple) and any(map(is_source, argument)):
        return list(argument)
    return [argument]


@dataclass(frozen=True)
class Dataset:
    """The rows that were read from `source`, and the split that they belong to, if it has any."""

    source: str
    rows: list[Any]  # all `MinimalPair`, all `MultipleChoice`, or all `Example`
    split: str | None

    @classmethod
    def from_source(
        cls, source: Source, split: str | None, n: int | None, column: ColumnNames
    ) -> Dataset:
        """Read the rows as `read_rows` does, and reject a mix of incompatible row types."""
        if n is not None:
            validate_integer("n", n, 1)
        rows, selected_split = read_rows(source, split, n, column)
        source_name = get_source_name(source)
        for row_type, label in _UNMIXABLE_ROW_TYPES.items():
            if len({isinstance(row, row_type) for row in rows}) > 1:
                raise InputError(f"{source_name} mixes {label} with other rows. Split it.")
        return cls(source_name, rows, selected_split)

    @property
    def has_multiple_choice(self) -> bool:
        return isinstance(self.rows[0], MultipleChoice)

    @property
    def has_minimal_pairs(self) -> bool:
        return isinstance(self.rows[0], MinimalPair)

    @property
    def examples(self) -> list[Example]:
        """The rows as examples: for multiple choice, the correct candidate. Raises for pairs."""
        if self.has_multiple_choice:
            return [row.candidates[row.answer_index] for row in self.rows]
        if self.has_minimal_pairs:
            raise InputError(
                f"{self.source} contains minimal pairs, not text. To use the good sentences as "
                'text, select their column with `column="text=NAME"`.'
            )
        return self.rows

    @property
    def info(self) -> DataInfo:
        """The source name, fingerprint and row count that a result stores."""
        fingerprint = compute_fingerprint([to_fingerprint_values(row) for row in self.rows])
        return DataInfo(source=self.source, fingerprint=fingerprint, n=len(self.rows))

    @property
    def notes(self) -> list[str]:
        """Notes for the result: the origin of the rows, and a likely formatting mistake."""
        notes = [BUNDLED_SAMPLE_NOTE] if self.source.lower() in BUNDLED_FILES else []
        if self.split:
            notes.append(f"The rows of {self.source} are from its {self.split} split.")
        if 2 * sum(map(_is_split_mid_word, self.rows)) > len(self.rows):
            notes.append(
                f"In most rows of {self.source}, no space separates prompt and completion, so they "
                "form one word. If that is unintended, start each completion with a space."
            )
        return notes


def _is_split_mid_word(row: object) -> bool:
    """Return whether the characters on both sides of the prompt's end are ASCII alphanumerics."""
    if not isinstance(row, Completion):
        return False
    boundary = row.prompt[-1] + row.completion[0]
    return boundary.isascii() and boundary.isalnum()


def read_concatenated(
    source: Source, split: str | None, n: int | None, column: ColumnNames
) -> tuple[Dataset, list[Document]]:
    """Return the source as one document, with all of its whitespace; and its non-blank rows.

    A newline separates the texts, unless a text already ends in one, as WikiText's hub rows do.
    """
    if n is not None:
        validate_integer("n", n, 1)
    texts, selected_split = read_text_stream(source, split, n, column)
    concatenated = "\n".join(text.removesuffix("\n") for text in texts)
    source_name = get_source_name(source)
    if len(concatenated) > MAX_TEXT_LENGTH:
        raise InputError(
            f"`concatenate=True` accepts up to {MAX_TEXT_LENGTH:,} characters, but {source_name} "
            f"has {len(concatenated):,}. Limit the rows with `n`."
        )
    documents = [Document(text.strip()) for text in texts if text.strip()]
    return Dataset(source_name, [Document(concatenated)], selected_split), documents
