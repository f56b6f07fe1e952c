"""Convert chat messages and tools from the OpenAI, TRL and ShareGPT formats to transformers'."""

from typing import Any

from interp_audit.data.row_types import Message
from interp_audit.data.schemas.cells import (
    decode_nested,
    drop_nulls,
    parse_list,
    parse_text_or_number,
)
from interp_audit.data.schemas.matching import parse_text
from interp_audit.formatting import format_excerpt

_ROLE_BY_ALIAS = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_INVALID_MESSAGE_ERROR = "must be a list of objects, each with a role and a content"


def parse_messages(value: Any) -> list[Message]:
    return [_parse_message(message) for message in parse_list(value)]


def parse_text_or_messages(value: Any) -> str | list[Message]:
    """Parse a column that has text in TRL's standard rows and messages in conversational ones."""
    decoded = decode_nested(value)
    items = decoded if isinstance(decoded, list) else [decoded]
    if items and all(map(_is_message, items)):
        return parse_messages(items)
    return parse_text_or_number(value)


def parse_history(value: Any) -> list[Message]:
    """Parse earlier turns: messages, Alpaca's [prompt, response] pairs, or alternating texts."""
    decoded = decode_nested(value)
    if isinstance(decoded, str):
        return [{"role": "user", "content": parse_text(decoded)}]
    items = parse_list(decoded)
    if all(map(_is_message, items)):
        return parse_messages(items)
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        items = [turn for pair in items for turn in pair]
    return [
        {"role": "assistant" if index % 2 else "user", "content": parse_text(turn)}
        for index, turn in enumerate(items)
    ]


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Parse JSON schemas of functions, or tool calls, with or without the `function` wrapper."""
    decoded = decode_nested(value)
    items = [decoded] if isinstance(decoded, dict) else parse_list(decoded)
    tools = [decode_nested(item) for item in items]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("must list each tool or tool call as an object")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}
        for tool in map(drop_nulls, tools)
    ]


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or _SHAREGPT_KEYS.keys() <= item.keys())


def _parse_message(item: Any) -> Message:
    """Normalize the keys, role, content and tool calls of one message."""
    if not _is_message(item):
        raise ValueError(_INVALID_MESSAGE_ERROR)
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in drop_nulls(item).items()}
    role = str(message.get("role")).strip().lower()
    if role not in _ROLE_BY_ALIAS:
        raise ValueError(
            f"has the role {format_excerpt(role)}, which is none of {', '.join(_ROLE_BY_ALIAS)}"
        )
    tool_calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        tool_calls = message.pop("content", None)
    if tool_calls:
        message["tool_calls"] = parse_tools(tool_calls)
    elif "content" not in message:
        raise ValueError(_INVALID_MESSAGE_ERROR)
    content = _parse_content(message.get("content", ""))
    return message | {"role": _ROLE_BY_ALIAS[role], "content": content}


def _parse_content(content: Any) -> str:
    """Parse text, or join a list of text parts. Images and other media are rejected."""
    if not isinstance(content, list):
        return parse_text_or_number(content)
    parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("has a content part that is not text, such as an image")
    return parse_text("".join(parts))
