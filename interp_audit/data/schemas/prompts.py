"""Assemble a prompt from all the columns that belong to it, and attach responses to it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from interp_audit.data.row_types import Chat, Completion, Message
from interp_audit.data.schemas.cells import parse_context, parse_list, parse_mapping
from interp_audit.data.schemas.matching import Field
from interp_audit.data.schemas.messages import parse_history, parse_tools

TextOrMessages = str | list[Message]

_CONTEXT_NAMES = ("context", "contexts", "passage", "article", "paragraph", "story")
# In the order of the fields of `PromptColumns`.
PROMPT_FIELDS = (
    Field(("system", "system_prompt", "system_message"), optional=True),
    Field(("tools", "functions"), parse_tools, optional=True),
    Field(("documents",), parse_list, optional=True),
    Field(("history",), parse_history, optional=True),
    Field(("instruction",), optional=True),
    Field(_CONTEXT_NAMES, parse_context, optional=True),
    Field(("input",), parse_context, optional=True),
    Field(("chat_template_kwargs",), parse_mapping, optional=True),
)

_UNSPACED_SCRIPT = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    r"\u3000-\u303f\uff00-\uffef]"
)
_NO_SPACE_AFTER = regex.compile(rf"[\s(\[{{“‘/-]|{_UNSPACED_SCRIPT}")
_NO_SPACE_BEFORE = regex.compile(r"[.,;:!?)\]](?!\d)|['’](s|t|d|m|re|ve|ll)\b")


@dataclass(frozen=True)
class PromptColumns:
    """The values of `PROMPT_FIELDS`: optional columns that extend the prompt of any row."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    documents: list[Any] | None = None
    history: list[Message] | None = None
    instruction: str | None = None
    context: str | None = None
    input: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def build_text(self, prompt: str, skip_repeats: bool = False) -> str:
        """Prepend the columns to `prompt`, separated by blank lines.

        `skip_repeats` omits the columns that `prompt` contains, as it may be formatted from them.
        """
        variables = self._get_template_variables()
        parts = [
            self.system,
            *(json.dumps(value, ensure_ascii=False) for value in variables.values()),
            "\n".join(message["content"] for message in self.history or []),
            self.instruction,
            self.context,
            self.input,
        ]
        prefixes = [
            part for part in parts if part and not (skip_repeats and _contains_phrase(prompt, part))
        ]
        return "\n\n".join([*prefixes, prompt])

    def build_chat(self, messages: Sequence[Message]) -> Chat:
        """Add the columns to `messages`, except those that the messages already contain."""
        first_turn_index = next(
            (index for index, message in enumerate(messages) if message["role"] != "system"), 0
        )
        system_messages = self._merge_system_prompt(list(messages[:first_turn_index]))
        turns = list(messages[first_turn_index:])
        prompt_text = "\n".join(message["content"] for message in messages[:-1])
        parts = (self.instruction, self.context, self.input)
        prefixes = [part for part in parts if part and not _contains_phrase(prompt_text, part)]
        if prefixes:
            index = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), 0)
            content = "\n\n".join([*prefixes, turns[index]["content"]])
            turns[index] = turns[index] | {"content": content}
        if self.history and turns[: len(self.history)] != self.history:
            turns = [*self.history, *turns]
        conversation = [*system_messages, *turns]
        if len(conversation) < 2 or not _is_assistant_reply(conversation[-1]):
            raise ValueError("the messages must end with the assistant's reply to an earlier one")
        variables = self._get_template_variables() | (self.chat_template_kwargs or {})
        return Chat(conversation, variables or None)

    def build_conversation(self, prompt: TextOrMessages | None, response: TextOrMessages) -> Chat:
        """Join `prompt` and `response` into a chat, omitting a prompt that `response` repeats."""
        response_messages = _to_messages(response, "assistant")
        prompt_messages = _to_messages(prompt, "user") if prompt else []
        has_user_turn = any(message["role"] == "user" for message in response_messages)
        starts_with_prompt = response_messages[: len(prompt_messages)] == prompt_messages
        if has_user_turn and (isinstance(prompt, str) or starts_with_prompt):
            return self.build_chat(response_messages)
        return self.build_chat([*prompt_messages, *response_messages])

    def _merge_system_prompt(self, system_messages: list[Message]) -> list[Message]:
        """Join `self.system` and `system_messages` into one message, unless one contains it."""
        contents = [message["content"] for message in system_messages]
        if not self.system or any(_contains_phrase(content, self.system) for content in contents):
            return system_messages
        return [{"role": "system", "content": "\n\n".join([self.system, *contents])}]

    def _get_template_variables(self) -> dict[str, Any]:
        """Return the non-empty columns that a chat template takes as variables."""
        variables = {"tools": self.tools, "documents": self.documents}
        return {name: value for name, value in variables.items() if value}


def _contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text`, with word boundaries at its first occurrence."""
    before, match, after = text.partition(phrase.strip())
    return bool(match) and not before[-1:].isalnum() and not after[:1].isalnum()


def _to_messages(value: TextOrMessages, role: str) -> list[Message]:
    """Wrap a text in one message with `role`. Messages are returned unchanged."""
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _is_assistant_reply(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"] or "tool_calls" in message)


def build_continuations(prompt: str, options: Sequence[str]) -> tuple[Completion, ...]:
    """Return one completion of `prompt` per option, inserting a space where none is present.

    The prompt's trailing spaces move to the options, so that all follow the same tokens.
    """
    stripped = prompt.rstrip(" ")
    if stripped != prompt or any(option[0].isspace() for option in options):
        spaces = prompt[len(stripped) :]
        return tuple(Completion(stripped, spaces + option) for option in options)
    return tuple(Completion(prompt, _get_separator(prompt, option) + option) for option in options)


def _get_separator(prompt: str, option: str) -> str:
    """Return a space, or "" if `option` continues a number, punctuation or an unspaced script."""
    continues_number = prompt[-1].isdigit() and option[0].isdigit()
    is_attached = _NO_SPACE_AFTER.match(prompt[-1]) or _NO_SPACE_BEFORE.match(option)
    return "" if continues_number or is_attached else " "
