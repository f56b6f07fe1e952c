"""Split a chat row into the generation prompt and the reply that is scored.

A finished conversation need not render as its generation prompt plus the reply: Mistral's template
moves the system message, and DeepSeek-R1's strips the reasoning. So the prompt is rendered as it is
for generation, and only the reply is taken from the finished conversation.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any

from interp_audit.data.row_types import Chat, Message
from interp_audit.data.schemas.cells import decode_nested
from interp_audit.errors import InputError
from interp_audit.formatting import format_excerpt
from interp_audit.models.tokenizer import Tokenizer, count_common_prefix

_MARKER = "X7f3a9c1e5bX"  # survives trimming and JSON escaping
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
_EMPTY_THINK_BLOCK = re.compile(r"\s*(?:<think>)?\s*</think>\s*(?=\S)")
_MAX_HEADER_LENGTH = 200  # characters
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)


def split_chat(chat: Chat, tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the generation prompt, and the last reply with the template's closing tokens."""
    errors = []
    for messages in _iterate_tool_call_variants(chat.messages):
        renderer = _Renderer(tokenizer, messages[:-1], chat.template_variables or {})
        try:
            return renderer.split_prompt_and_reply(messages[-1])
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _iterate_tool_call_variants(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield `messages` with tool arguments as objects or JSON, and empty content as "" or None.

    Each template accepts only some of these forms.
    """
    if not any("tool_calls" in message for message in messages):
        yield messages
        return
    # Generated ids may be part of the prompt, but not of the scored reply.
    sources = [messages] if "tool_calls" in messages[-1] else [messages, _generate_ids(messages)]
    for source, as_json, empty_content in product(sources, (False, True), ("", None)):
        yield [_convert_tool_calls(message, as_json, empty_content) for message in source]


def _generate_ids(messages: list[Message]) -> list[Message]:
    """Number the tool calls and their results with the 9-character ids that Mistral requires."""
    converted = []
    unanswered: list[tuple[str | None, str]] = []  # the original and the new id of each call
    new_ids = (f"call{index:05d}" for index in count())
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": next(new_ids)} for call in message["tool_calls"]]
            originals = [call.get("id") for call in message["tool_calls"]]
            unanswered = list(zip(originals, (call["id"] for call in calls), strict=True))
            converted.append(message | {"tool_calls": calls})
        elif message["role"] == "tool" and unanswered:
            originals = [original for original, _ in unanswered]
            result_id = message.get("tool_call_id")
            _, new_id = unanswered.pop(originals.index(result_id) if result_id in originals else 0)
            converted.append(message | {"tool_call_id": new_id})
        else:
            converted.append(message)
    return converted


def _convert_tool_calls(message: Message, as_json: bool, empty_content: str | None) -> Message:
    """Return `message` with tool arguments as JSON text if `as_json`, and else as objects."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function")
        if isinstance(function, dict) and "arguments" in function:
            arguments = decode_nested(function["arguments"])
            if as_json and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            call = call | {"function": function | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls, "content": message["content"] or empty_content}


@dataclass(frozen=True)
class _ReplyParts:
    reasoning: str
    think_block: str  # `reasoning` in its <think> tags
    answer: Message  # the reply without it
    variants: list[Message]  # the reply with inline and with keyed reasoning; the input's is first

    @classmethod
    def from_message(cls, reply: Message) -> _ReplyParts:
        """Separate the reasoning of `reply`, in its content or under a key, from the answer."""
        content = reply["content"] or ""
        answer = {key: value for key, value in reply.items() if key not in _REASONING_KEYS}
        if match := _INLINE_REASONING.match(content):
            reasoning, think_block = match[1].strip(), match[0]
            answer["content"] = content[match.end() :]
        else:
            values = (str(reply[key]).strip() for key in _REASONING_KEYS if reply.get(key))
            reasoning = next(values, "")
            think_block = f"<think>\n{reasoning}\n</think>\n\n"
        if not reasoning:
            return cls("", "", answer, [reply])
        inline = answer | {"content": think_block + (answer["content"] or "")}
        keyed = answer | dict.fromkeys(_REASONING_KEYS, reasoning)
        return cls(reasoning, think_block, answer, [inline, keyed] if match else [keyed, inline])

    def is_reasoning_intact(self, prompt: str, scored: str) -> bool:
        """Return whether `scored` contains the reasoning, with no extra <think> block before it."""
        if not self.reasoning:
            return True
        prefix = scored.partition(self.reasoning)[0]
        return (
            scored.count(self.reasoning) > (self.answer["content"] or "").count(self.reasoning)
            and prefix.count("<think>") + _ends_with_think_tag(prompt) <= 1
            and "</think>" not in prefix
        )


@dataclass(frozen=True)
class _Renderer:
    """Renders one conversation history with different replies."""

    tokenizer: Tokenizer
    history: list[Message]  # all messages before the reply
    variables: dict[str, Any]

    def split_prompt_and_reply(self, reply: Message) -> tuple[str, str]:
        """Return the generation prompt, and the text of `reply` that is scored."""
        parts = _ReplyParts.from_message(reply)
        renderer = self._select_thinking_mode(reply, has_reasoning=bool(parts.reasoning))
        prompt = renderer.render()
        for variant in parts.variants:
            scored = renderer._render_reply(prompt, variant)
            if scored is not None and parts.is_reasoning_intact(prompt, scored):
                break
        else:
            scored = renderer._assemble_reply(prompt, parts.think_block, parts.answer)
        renderer._validate_nothing_dropped(prompt, scored, reply)
        scored = _strip_next_header(prompt, scored)
        if empty_block := _EMPTY_THINK_BLOCK.match(scored):  # inserted by the template
            return prompt + empty_block[0], scored[empty_block.end() :]
        return prompt, scored

    def render(self, reply: Message | None = None) -> str:
        """Render the history with `reply`, or without one the generation prompt."""
        messages = [*self.history, reply] if reply else self.history
        return self.tokenizer.render_chat(messages, reply is None, **self.variables)

    def _select_thinking_mode(self, reply: Message, has_reasoning: bool) -> _Renderer:
        """Return a renderer whose thinking switch matches `reply`, unless the row sets it.

        Thinking is disabled only if the conversation then continues the generation prompt. Qwen3,
        for example, writes an empty <think> block before a reply without reasoning.
        """
        template = str(self.tokenizer.backend.chat_template)
        if "thinking" not in template or self.variables.keys() & _THINKING_SWITCHES:
            return self
        switches = dict.fromkeys(_THINKING_SWITCHES, has_reasoning)
        switched = replace(self, variables=self.variables | switches)
        if has_reasoning or self.render(reply).startswith(switched.render()):
            return switched
        return self

    def _render_tail(self, reply: Message | None = None) -> str:
        """Render what follows the content of the history's last message."""
        *earlier, last = self.history
        marked = last | {"content": (last["content"] or "") + _MARKER}
        rendered = replace(self, history=[*earlier, marked]).render(reply)
        if _MARKER not in rendered:
            raise self._create_error(f"omits the {last['role']} message before the reply")
        return rendered.rpartition(_MARKER)[2]

    def _render_reply(self, prompt: str, reply: Message) -> str | None:
        """Return `reply` as the template writes it, or None if that does not continue `prompt`."""
        if (conversation := self.render(reply)).startswith(prompt):
            return conversation[len(prompt) :]
        prompt_tail, tail = self._render_tail(), self._render_tail(reply)
        return tail[len(prompt_tail) :] if tail.startswith(prompt_tail) else None

    def _assemble_reply(self, prompt: str, think_block: str, answer: Message) -> str:
        """Put `think_block` before `answer`, which is rendered without its turn's header."""
        placeholder = _MARKER.swapcase()
        placeholder_turn = self._render_tail({"role": "assistant", "content": placeholder})
        header = _TAG_OR_CHARACTER.findall(placeholder_turn.partition(placeholder)[0])
        turn = _TAG_OR_CHARACTER.findall(self._render_tail(answer))
        if _ends_with_think_tag(prompt):
            think_block = think_block.lstrip().removeprefix("<think>").lstrip()
        return think_block + "".join(turn[count_common_prefix(header, turn) :])

    def _validate_nothing_dropped(self, prompt: str, scored: str, reply: Message) -> None:
        """Reject a template that silently omits tools, documents, a message or a tool call."""
        for name in self.variables.keys() & {"tools", "documents"}:
            if replace(self, variables=self.variables | {name: None}).render() == prompt:
                raise self._create_error(f"omits the {name}")
        for index, message in enumerate(self.history):
            if message["role"] != "assistant" and message["content"].strip() not in prompt:
                history = list(self.history)
                history[index] = message | {"content": _MARKER}
                if _MARKER not in replace(self, history=history).render():
                    raise self._create_error(f"omits a {message['role']} message")
        for text, messages in ((prompt, self.history), (scored, [reply])):
            for call in (call for message in messages for call in message.get("tool_calls", [])):
                function = call.get("function")
                if isinstance(function, dict) and str(function.get("name", "")) not in text:
                    raise self._create_error("omits a tool call")

    def _create_error(self, problem: str) -> InputError:
        return InputError(
            f"The chat template of {self.tokenizer.model_name} {problem}, in the conversation that "
            f"starts {format_excerpt(self.history[0]['content'] or '')}. Use a model whose "
            "template supports that, or write it into a user message."
        )


def _ends_with_think_tag(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _strip_next_header(prompt: str, scored: str) -> str:
    """Remove from `scored` the next turn's header, which some templates always append.

    Those end `scored` as they end `prompt`: with a closing tag, and then the header.
    """
    prompt_end, scored_end = (
        _TAG_OR_CHARACTER.findall(text[-_MAX_HEADER_LENGTH:])[::-1] for text in (prompt, scored)
    )
    suffix = scored_end[: count_common_prefix(prompt_end, scored_end)][::-1]
    tag_indices = [index for index, segment in enumerate(suffix) if len(segment) > 1]
    if len(tag_indices) < 2:
        return scored
    return scored.removesuffix("".join(suffix[tag_indices[1] :]))
