"""Multiple-choice rows: the general schemas, and those of well-known benchmarks.

The benchmarks get the zero-shot prompts of lm-evaluation-harness, which most papers report.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from numbers import Real
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from interp_audit.data.row_types import Completion, Example, MultipleChoice
from interp_audit.data.schemas.cells import (
    decode_nested,
    drop_nulls,
    parse_label,
    parse_list,
    parse_text_list,
    parse_text_or_number,
)
from interp_audit.data.schemas.matching import Field, RowSchema
from interp_audit.data.schemas.messages import parse_text_or_messages
from interp_audit.data.schemas.prompts import (
    PROMPT_FIELDS,
    PromptColumns,
    TextOrMessages,
    build_continuations,
)
from interp_audit.formatting import format_excerpt

_MAX_CHOICE_COLUMNS = 10
_ANSWER_FORMATS = ("index", "letter", "text")
_HARNESS_TEMPLATE = "Question: {}\nAnswer:"
_PROMPT_NAMES = (
    "prompt",
    "query",
    "question_stem",
    "instruction",
    "ctx",
    "input",
    "text",
    "context",
)
_ANSWER_NAMES = (
    "answer",
    "answerkey",
    "answer_key",
    "correct_answer",
    "label",
    "gold",
    "target",
    "completion",
    "response",
    "output",
)


class _Choices(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None  # the keys by which the answer refers to them, if any
    are_numbers: bool = False  # whether an integer answer could be a choice instead of an index


def _parse_choices(value: Any) -> _Choices:
    """Parse a list, ARC's `{"text": [...], "label": [...]}`, or a mapping from label to text."""
    decoded = decode_nested(value)
    if isinstance(decoded, list) and decoded and all(isinstance(item, dict) for item in decoded):
        decoded = {key: [item.get(key) for item in decoded] for key in ("text", "label")}
    if not isinstance(decoded, dict):
        items = parse_list(decoded)
        are_numbers = any(isinstance(item, Real) for item in items)
        return _Choices(list(map(parse_text_or_number, items)), are_numbers=are_numbers)
    if "text" not in decoded:
        text_by_label = drop_nulls(decoded)
        decoded = {"text": list(text_by_label.values()), "label": list(text_by_label)}
    texts = parse_list(decoded["text"])
    labels = parse_list(decoded.get("label"))
    if len(texts) != len(labels):
        raise ValueError(f"has {len(texts)} texts but {len(labels)} labels")
    return _Choices(list(map(parse_text_or_number, texts)), list(map(parse_label, labels)))


def _parse_answer(value: Any) -> int | str:
    """Return an integral number as an `int`, and any other value as stripped text."""
    is_integer = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_integer else parse_label(value)


def _find_answer_index(choices: _Choices, answer: int | str, formats: Sequence[str]) -> int:
    """Return the index of the choice that `answer` denotes. All `formats` that match must agree."""
    key = str(answer)
    if choices.labels and key in choices.labels and "letter" in formats:
        return choices.labels.index(key)
    if isinstance(answer, int) and not choices.are_numbers and "index" in formats:
        formats = ["index"]
    texts = [text.strip() for text in choices.texts]
    letters = list(ascii_uppercase[: len(texts)])
    keys = {"index": list(map(str, range(len(texts)))), "letter": letters, "text": texts}
    index_by_format = {name: keys[name].index(key) for name in formats if key in keys[name]}
    if not index_by_format:
        letter = key.strip("().").upper()
        if list(formats) != ["text"] and letter in letters:  # MedQA's `answer_idx` is a letter
            return letters.index(letter)
        raise ValueError(
            f"the answer {format_excerpt(key)} is not the {' or '.join(formats)} of one of the "
            f"{len(texts)} choices. Indices count from 0, and a test split may have no answers"
        )
    if len({texts[index] for index in index_by_format.values()}) > 1:
        first, second = index_by_format
        raise ValueError(
            f"the answer {format_excerpt(key)} is the {first} of one choice and the {second} of "
            f"another. Rename its column to answer_{first} or answer_{second}, or map it with "
            "`column`"
        )
    return next(iter(index_by_format.values()))


def _build_row(
    prompt: TextOrMessages,
    choices: _Choices,
    answer: int | str,
    *prompt_values: Any,
    template: str | None = None,
    formats: Sequence[str] = _ANSWER_FORMATS,
) -> MultipleChoice:
    """Build a row. `template` formats a text `prompt`; `prompt_values` fill `PromptColumns`."""
    if len(choices.texts) < 2 or not all(text.strip() for text in choices.texts):
        raise ValueError("a row needs at least 2 choices, and none may be empty")
    columns = PromptColumns(*prompt_values)
    candidates: tuple[Example, ...]
    if not isinstance(prompt, str):
        candidates = tuple(columns.build_conversation(prompt, text) for text in choices.texts)
    elif template:
        options = [f" {text.strip()}" for text in choices.texts]
        candidates = build_continuations(columns.build_text(template.format(prompt)), options)
    else:
        full_prompt = columns.build_text(prompt, skip_repeats=True)
        candidates = build_continuations(full_prompt, choices.texts)
    answer_index = _find_answer_index(choices, answer, formats)
    return MultipleChoice(tuple(choices.texts), answer_index, candidates)


def _build_row_from_choice_columns(
    prompt: TextOrMessages,
    answer: int | str,
    *values: Any,
    template: str | None,
    formats: Sequence[str],
    is_one_based: bool,
) -> MultipleChoice:
    """Like `_build_row`. `values` has one cell per choice column, then the `PromptColumns`."""
    texts = list(values[:_MAX_CHOICE_COLUMNS])
    while texts[-1] is None:
        texts.pop()
    if is_one_based and str(answer).isdecimal() and len(formats) > 1:
        raise ValueError(
            f"with numbered choice columns, the answer {answer} could count from 0 or from 1. "
            "Use a letter, or name its column answer_index (from 0) or answer_text"
        )
    choices = _Choices([text or "" for text in texts])
    prompt_values = values[_MAX_CHOICE_COLUMNS:]
    return _build_row(prompt, choices, answer, *prompt_values, template=template, formats=formats)


def _clean_hellaswag_text(text: str) -> str:
    """Remove WikiHow's bracketed markup. A step's title ends the sentence before it."""
    without_markup = re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". "))
    return without_markup.replace("  ", " ")


def _build_hellaswag_row(
    activity: str, context: str, endings: list[str], label: int | str, context_end: str | None
) -> MultipleChoice:
    prompt = _clean_hellaswag_text(f"{activity}: {context} {(context_end or '').capitalize()}")
    choices = _Choices(list(map(_clean_hellaswag_text, endings)))
    candidates = build_continuations(prompt, [f" {text}" for text in choices.texts])
    answer_index = _find_answer_index(choices, label, ["index"])
    return MultipleChoice(tuple(choices.texts), answer_index, candidates)


def _build_piqa_row(goal: str, first: str, second: str, label: int | str) -> MultipleChoice:
    choices = _Choices([first, second])
    return _build_row(goal, choices, label, template=_HARNESS_TEMPLATE, formats=["index"])


def _build_winogrande_row(sentence: str, first: str, second: str, answer: str) -> MultipleChoice:
    """Substitute each option for the `_` in `sentence`. The rest of the sentence is scored."""
    before, blank, after = sentence.partition("_")
    if not (blank and after.strip()) or answer not in ("1", "2"):
        raise ValueError("a WinoGrande row needs a _ inside its sentence, and the answer 1 or 2")
    candidates = tuple(Completion(before + text, f" {after.strip()}") for text in (first, second))
    return MultipleChoice((first, second), int(answer) - 1, candidates)


def _create_choice_fields(prefixes: Sequence[str], suffixes: Sequence[object]) -> list[Field]:
    """Return one field per suffix, named by any prefix. Only the first two are required."""
    return [
        Field(
            tuple(f"{prefix}{suffix}" for prefix in prefixes),
            parse_text_or_number,
            optional=index >= 2,
        )
        for index, suffix in enumerate(suffixes[:_MAX_CHOICE_COLUMNS])
    ]


def _create_general_schemas() -> list[RowSchema]:
    """Return one schema per combination of prompt column, answer column and choice columns."""
    prompts = [
        (Field(("question",), parse_text_or_messages), "{}\nAnswer:"),
        (Field(_PROMPT_NAMES, parse_text_or_messages), None),
    ]
    answers: list[tuple[Field, Sequence[str]]] = [
        (Field(("answer_index", "answer_idx"), _parse_answer), ["index"]),
        (Field(("answer_letter",), _parse_answer), ["letter"]),
        (Field(("answer_text",), _parse_answer), ["text"]),
        (Field(_ANSWER_NAMES, _parse_answer), _ANSWER_FORMATS),
    ]
    prefixes = ("option", "option_", "choice", "choice_")
    lettered = _create_choice_fields((*prefixes, "answer_", "op", ""), ascii_lowercase)
    zero_based = _create_choice_fields(prefixes, range(_MAX_CHOICE_COLUMNS))
    one_based = _create_choice_fields(prefixes, range(1, _MAX_CHOICE_COLUMNS + 1))
    schemas = []
    for (prompt, template), (answer, formats) in product(prompts, answers):
        build = partial(_build_row, template=template, formats=formats)
        fields: tuple[Field, ...] = (prompt, _CHOICES_FIELD, answer, *PROMPT_FIELDS)
        schemas.append(RowSchema(build, fields, is_listed=formats == _ANSWER_FORMATS))
        for choice_fields in (lettered, zero_based, one_based):
            build = partial(
                _build_row_from_choice_columns,
                template=template,
                formats=formats,
                is_one_based=choice_fields is one_based,
            )
            fields = (prompt, answer, *choice_fields, *PROMPT_FIELDS)
            schemas.append(RowSchema(build, fields, is_listed=False))
    return schemas


_CHOICES_FIELD = Field(("choices", "options", "endings", "answer_choices"), _parse_choices)
_LABEL_FIELD = Field(("label",), _parse_answer)

_HELLASWAG_SCHEMA = RowSchema(
    _build_hellaswag_row,
    (
        Field(("activity_label",)),
        Field(("ctx_a",)),
        Field(("endings",), parse_text_list),
        _LABEL_FIELD,
        Field(("ctx_b",), optional=True),
    ),
    is_listed=False,
)
_PIQA_SCHEMA = RowSchema(
    _build_piqa_row,
    (Field(("goal",)), Field(("sol1",)), Field(("sol2",)), _LABEL_FIELD),
    is_listed=False,
)
_ARC_SCHEMA = RowSchema(
    partial(_build_row, template=_HARNESS_TEMPLATE),
    (Field(("question",)), _CHOICES_FIELD, Field(("answerkey",), parse_label), *PROMPT_FIELDS),
    is_listed=False,
)
_WINOGRANDE_SCHEMA = RowSchema(
    _build_winogrande_row,
    (
        Field(("sentence",)),
        Field(("option1",)),
        Field(("option2",)),
        Field(("answer",), parse_label),
    ),
    is_listed=False,
)
MULTIPLE_CHOICE_SCHEMAS = (
    _HELLASWAG_SCHEMA,
    _PIQA_SCHEMA,
    _ARC_SCHEMA,
    _WINOGRANDE_SCHEMA,
    *_create_general_schemas(),
)
