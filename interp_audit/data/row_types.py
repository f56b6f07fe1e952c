"""The types of row that can be scored, whatever columns they were read from.

A dataset's fingerprint hashes the field values in order. Reordering fields changes ledger keys.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

Message = dict[str, Any]

# Field metadata for fields that were added later, so that stored fingerprints stay valid.
_OMIT_IF_NONE = "omit_from_fingerprint_if_none"


@dataclass(frozen=True, slots=True)
class Document:
    """A text that is scored in full."""

    text: str
    task_id: int | None = None

    @property
    def preview(self) -> str:
        """The text that identifies this row in tables and messages."""
        return self.text


@dataclass(frozen=True, slots=True)
class Completion:
    """A `completion` that is scored conditional on `prompt`."""

    prompt: str
    completion: str
    task_id: int | None = None  # of an MBPP row, where it determines the split

    @property
    def preview(self) -> str:
        """The text that identifies this row in tables and messages."""
        return self.prompt


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation whose last message, the assistant's, is scored."""

    messages: list[Message]
    # Variables of the chat template, such as `tools`.
    template_variables: dict[str, Any] | None = field(default=None, metadata={_OMIT_IF_NONE: True})

    @property
    def preview(self) -> str:
        """The text that identifies this row in tables and messages."""
        return self.messages[-2].get("content") or ""


Example = Document | Completion | Chat


@dataclass(frozen=True, slots=True)
class MinimalPair:
    """Two texts, of which the model should assign `good` the higher probability."""

    good: str
    bad: str
    paradigm: str | None = None
    phenomenon: str | None = None
    # `good` and `bad` as continuations, if the row has a prompt.
    prompted: tuple[Example, ...] | None = field(default=None, metadata={_OMIT_IF_NONE: True})

    @property
    def candidates(self) -> tuple[Example, ...]:
        """The examples to score, in the order good, bad."""
        return self.prompted or (Document(self.good), Document(self.bad))


@dataclass(frozen=True, slots=True)
class MultipleChoice:
    """A question whose correct answer is `choices[answer_index]`."""

    choices: tuple[str, ...]
    answer_index: int
    candidates: tuple[Example, ...]  # the example to score for each choice

    @property
    def byte_counts(self) -> list[int]:
        """The UTF-8 length of each stripped choice, or all 1 if the scored texts are identical."""
        completions = {
            candidate.completion if isinstance(candidate, Completion) else None
            for candidate in self.candidates
        }
        if len(completions) == 1 and None not in completions:  # the choices are in the prompt
            return [1] * len(self.choices)
        return [len(choice.strip().encode()) for choice in self.choices]


Row = Example | MinimalPair | MultipleChoice


def to_fingerprint_values(value: Any) -> Any:
    """Convert a row to nested lists of its field values, for hashing as JSON."""
    if isinstance(value, tuple):
        return [to_fingerprint_values(item) for item in value]
    if not is_dataclass(value):
        return value
    return [
        to_fingerprint_values(getattr(value, row_field.name))
        for row_field in fields(value)
        if _OMIT_IF_NONE not in row_field.metadata or getattr(value, row_field.name) is not None
    ]
