"""The row schemas of `eval`, `fit` and `compose`, and the user's mapping of fields to columns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from interp_audit.data import blimp
from interp_audit.data.row_types import Chat, Completion, Document, Example, Message, MinimalPair
from interp_audit.data.schemas.cells import (
    parse_answer,
    parse_context,
    parse_first_answer,
    parse_integer,
    parse_label,
    parse_text_list,
)
from interp_audit.data.schemas.matching import Field, RowSchema, SchemaSet, normalize_column_name
from interp_audit.data.schemas.messages import parse_messages, parse_text_or_messages
from interp_audit.data.schemas.multiple_choice import MULTIPLE_CHOICE_SCHEMAS
from interp_audit.data.schemas.prompts import (
    PROMPT_FIELDS,
    PromptColumns,
    TextOrMessages,
    build_continuations,
)
from interp_audit.errors import InputError
from interp_audit.validation import validate_choice

# NAME or FIELD=NAME; several of those, as a list or comma-separated; or a field-to-name mapping.
ColumnNames = str | Iterable[str] | Mapping[str, str] | None

_MAPPING_HINT = (
    'Map fields to columns, as in `column="prompt=q,completion=a"` or `column="text=body"`.'
)


def _join_distinct(request: str, *others: TextOrMessages | None) -> str:
    """Append `others` to `request`, except those that contain it or are contained in it."""
    for other in others:
        if isinstance(other, str) and other.strip() not in request and request.strip() not in other:
            request = f"{request}\n\n{other}"
    return request


def _add_context(
    columns: PromptColumns, text: TextOrMessages | None, request: str
) -> PromptColumns:
    """Append `text` to the context, unless it is a formatted copy of the row with `request`."""
    if not isinstance(text, str) or request.strip() in text:
        return columns
    context = _join_distinct(columns.context, text) if columns.context else text
    return replace(columns, context=context)


def _build_minimal_pair(
    good: TextOrMessages,
    bad: TextOrMessages,
    paradigm: str | None,
    phenomenon: str | None,
    blimp_phenomenon: str | None,
    uid: str | None,
    prompt: TextOrMessages | None,
    question: str | None,
    text: TextOrMessages | None,
    *prompt_values: Any,
) -> MinimalPair:
    """Build a pair of texts or replies, conditioned on `prompt` or `question` if there is one."""
    # `uid` is the paradigm in BLiMP, and a row identifier anywhere else.
    if blimp_phenomenon or uid in blimp.PARADIGMS:
        paradigm = paradigm or uid
    phenomenon = phenomenon or blimp_phenomenon
    if phenomenon == "s-selection":  # which BLiMP's twelve phenomena count as argument structure
        phenomenon = "argument_structure"
    columns = PromptColumns(*prompt_values)
    if isinstance(prompt, str):
        prompt = _join_distinct(prompt, question)
    if not (isinstance(good, str) and isinstance(bad, str)) or isinstance(prompt, list):
        good_chat = columns.build_conversation(prompt or question, good)
        bad_chat = columns.build_conversation(prompt or question, bad)
        if good_chat.messages[:-1] != bad_chat.messages[:-1]:
            raise ValueError("the two conversations may differ only in their last reply")
        good_reply = good_chat.messages[-1]["content"]
        bad_reply = bad_chat.messages[-1]["content"]
        return MinimalPair(good_reply, bad_reply, paradigm, phenomenon, (good_chat, bad_chat))
    # A `text` that ends with one of the alternatives is the whole example, not a prompt.
    if isinstance(text, str) and not text.strip().endswith((good.strip(), bad.strip())):
        if prompt or question:
            columns = _add_context(columns, text, prompt or question or "")
        else:
            prompt = text
    if prompt:
        prompt = columns.build_text(prompt, skip_repeats=True)
    elif question:
        prompt = columns.build_text(f"{question}\nAnswer:")
    else:
        prompt = columns.build_text("").removesuffix("\n\n")
    prompted = build_continuations(prompt, [good, bad]) if prompt else None
    return MinimalPair(good.strip(), bad.strip(), paradigm, phenomenon, prompted)


def _build_chat(messages: list[Message], reply: TextOrMessages | None, *prompt_values: Any) -> Chat:
    """Build a chat, appending `reply` if `messages` end before the assistant's turn."""
    if not messages:
        raise ValueError("the list of messages is empty")
    columns = PromptColumns(*prompt_values)
    if reply and messages[-1]["role"] != "assistant":
        return columns.build_conversation(messages, reply)
    return columns.build_chat(messages)


def _build_mbpp_row(
    task: str, code: str, tests: list[str], setup_code: str | None, task_id: int | None
) -> Completion:
    """Use the task, its setup code and its tests as the prompt, and `code` as the completion."""
    lines = [task, setup_code, *tests] if setup_code else [task, *tests]
    return Completion("\n".join(lines) + "\n", code, task_id)


def _build_completion(
    prompt: TextOrMessages, completion: TextOrMessages, _label: None, *prompt_values: Any
) -> Example:
    """Build a `Completion` from two texts, or a `Chat` if either is a list of messages."""
    columns = PromptColumns(*prompt_values)
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(columns.build_text(prompt, skip_repeats=True), completion)
    return columns.build_conversation(prompt, completion)


def _reject_false_label(label: Any) -> None:
    """Raise for the label False, which marks an undesirable completion in TRL's unpaired rows."""
    if str(label).strip().lower() == "false":
        raise ValueError("is false, which marks an undesirable completion. Remove such rows")


def _build_question_row(
    question: str, answer: str, text: TextOrMessages | None, *prompt_values: Any
) -> Completion:
    columns = PromptColumns(*prompt_values)
    if text != answer:
        columns = _add_context(columns, text, question)
    return Completion(columns.build_text(f"{question}\nAnswer:"), f" {answer}")


def _build_instruction_row(
    instruction: TextOrMessages,
    response: TextOrMessages,
    text: TextOrMessages | None,
    question: TextOrMessages | None,
    *prompt_values: Any,
) -> Example:
    """Build a row whose input and context follow `instruction`, as in Alpaca and Dolly."""
    columns = PromptColumns(*prompt_values)
    if not (isinstance(instruction, str) and isinstance(response, str)):
        return columns.build_conversation(instruction, response)
    request = "\n\n".join(filter(None, [instruction, columns.input, columns.context]))
    # Alpaca's `text` is the whole formatted row, which contains the response.
    if text == response or (isinstance(text, str) and instruction.strip() in text):
        text = None
    request = _join_distinct(request, text, question)
    prompt = replace(columns, input=None, context=None).build_text(request)
    is_separated = prompt[-1].isspace() or response[0].isspace()
    return Completion(prompt if is_separated else prompt + "\n", response)


def _build_document(
    text: str, instruction: str | None = None, context: str | None = None
) -> Example:
    """Build a `Document`, or a `Completion` if `instruction` or `context` is not in `text`."""
    text = text.strip()
    if not (instruction or context):
        return Document(text)
    columns = PromptColumns(instruction=instruction, context=context)
    prompt = columns.build_text(text, skip_repeats=True).removesuffix(text)
    return Completion(prompt, text) if prompt else Document(text)


def _create_pair_schema(good_names: tuple[str, ...], bad_names: tuple[str, ...]) -> RowSchema:
    fields = (
        Field(good_names, parse_text_or_messages),
        Field(bad_names, parse_text_or_messages),
        Field(("paradigm",), parse_label, optional=True),
        Field(("phenomenon",), parse_label, optional=True),
        Field(("linguistics_term",), parse_label, optional=True),
        Field(("uid",), str, optional=True),
        Field(
            ("prompt", "query", "conversations", "messages"), parse_text_or_messages, optional=True
        ),
        Field(("question",), optional=True),
        _FURTHER_TEXT_FIELD,
        *PROMPT_FIELDS,
    )
    return RowSchema(_build_minimal_pair, fields)


def _create_question_schema(answer_field: Field, is_listed: bool = True) -> RowSchema:
    fields = (Field(("question",)), answer_field, _FURTHER_TEXT_FIELD, *PROMPT_FIELDS)
    return RowSchema(_build_question_row, fields, is_listed)


def _create_chat_schema(*column_names: str) -> RowSchema:
    fields = (
        Field(column_names, parse_messages),
        Field(
            ("completion", "response", "output", "answer"), parse_text_or_messages, optional=True
        ),
        *PROMPT_FIELDS,
    )
    return RowSchema(_build_chat, fields)


_TEXT_FIELD = Field(("text", "sentence"))
_FURTHER_TEXT_FIELD = Field(("text", "prompt"), parse_text_or_messages, optional=True)
_TEXT_ONLY_SCHEMA = RowSchema(_build_document, (_TEXT_FIELD,))
# In order of precedence.
_SCHEMAS = (
    _create_pair_schema(
        good_names=("good", "sentence_good", "sen", "good_sentence", "grammatical"),
        bad_names=("bad", "sentence_bad", "wrong_sen", "bad_sentence", "ungrammatical"),
    ),
    *MULTIPLE_CHOICE_SCHEMAS,
    _create_chat_schema("messages"),
    RowSchema(
        _build_mbpp_row,
        (
            Field(("text", "prompt")),
            Field(("code",)),
            Field(("test_list",), parse_text_list),
            Field(("test_setup_code",), optional=True),
            Field(("task_id",), parse_integer, optional=True),
        ),
        is_listed=False,
    ),
    RowSchema(
        _build_completion,
        (
            Field(("prompt", "text"), parse_text_or_messages),
            Field(("completion",), parse_text_or_messages),
            Field(("label",), _reject_false_label, optional=True),
            *PROMPT_FIELDS,
        ),
    ),
    _create_question_schema(Field(("answer",), parse_answer)),
    _create_question_schema(Field(("answers",), parse_first_answer), is_listed=False),
    RowSchema(
        _build_instruction_row,
        (
            Field(("instruction", "prompt", "question", "query", "input"), parse_text_or_messages),
            Field(("response", "output", "completion", "answer"), parse_text_or_messages),
            _FURTHER_TEXT_FIELD,
            Field(("question", "query"), parse_text_or_messages, optional=True),
            *PROMPT_FIELDS,
        ),
    ),
    _create_pair_schema(good_names=("chosen",), bad_names=("rejected",)),
    _create_chat_schema("conversations", "conversation"),
    # Beside plain text, columns such as `paragraph` and `system` are metadata.
    RowSchema(
        _build_document,
        (
            _TEXT_FIELD,
            Field(("instruction",), optional=True),
            Field(("context",), parse_context, optional=True),
        ),
    ),
)
_FIELD_NAMES = dict.fromkeys(field.name for schema in _SCHEMAS for field in schema.fields)


def select_row_schemas(column: ColumnNames = None) -> SchemaSet:
    """Return all schemas; or, if `column` maps fields to columns, those that have these fields.

    A field that is mapped to the empty name is ignored.
    """
    mapping = _parse_column_mapping(column)
    if not mapping:
        return SchemaSet(_SCHEMAS, _MAPPING_HINT, positional_schema=_TEXT_ONLY_SCHEMA)
    mapped_fields = {field for field, name in mapping.items() if name}
    # Mapping only `text` selects plain text, whatever other columns the table has.
    candidates = [_TEXT_ONLY_SCHEMA] if mapped_fields == {"text"} else _SCHEMAS
    compatible = [
        schema for schema in candidates if mapped_fields <= {field.name for field in schema.fields}
    ]
    if not compatible:
        raise InputError(f"No row schema has the fields {' and '.join(mapping)}. {_MAPPING_HINT}")
    preferred = [schema for schema in compatible if mapped_fields & set(schema.required_names)]
    schemas = [
        replace(schema, fields=tuple(_apply_mapping(field, mapping) for field in schema.fields))
        for schema in preferred or compatible
    ]
    return SchemaSet((*map(_add_mbpp_fields, schemas), *schemas), _MAPPING_HINT)


def _add_mbpp_fields(schema: RowSchema) -> RowSchema:
    """Return a variant of `schema` that keeps the `task_id`, and so the split, of MBPP rows.

    It also requires `test_list`, because the task ids of other datasets do not encode a split.
    """
    fields = (*schema.fields, Field(("test_list",), str), Field(("task_id",), parse_integer))
    return RowSchema(partial(_build_row_with_task_id, schema), fields, is_listed=False)


def _build_row_with_task_id(schema: RowSchema, *values: Any) -> Any:
    *schema_values, _test_list, task_id = values
    row = schema.build(*schema_values)
    return replace(row, task_id=task_id) if isinstance(row, Document | Completion) else row


def _apply_mapping(field: Field, mapping: Mapping[str, str]) -> Field:
    """Bind `field` to its column in `mapping`. An optional field's cells may still be empty."""
    if field.name not in mapping:
        return field
    if not mapping[field.name]:
        return replace(field, is_ignored=True)
    return replace(field, names=(mapping[field.name],), is_mapped=True)


def _parse_column_mapping(column: ColumnNames) -> dict[str, str]:
    """Return the column name of each field in `column`. A name without a field maps `text`."""
    if not isinstance(column, Mapping):
        entries = ",".join([column] if isinstance(column, str) else column or []).split(",")
        assignments = [entry.rpartition("=") for entry in entries if entry.strip()]
        column = {field or "text": name for field, _, name in assignments}
        if len(column) < len(assignments):
            raise InputError("`column` names a field twice. Write each as FIELD=NAME, once.")
    mapping = {normalize_column_name(field): name.strip() for field, name in column.items()}
    for field in mapping:
        validate_choice("field in `column`", field, _FIELD_NAMES)
    return mapping
