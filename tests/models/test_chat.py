"""Each template imitates one behavior of published chat templates."""

import copy

import pytest

import interp_audit as ia
from interp_audit.data.sources import read_rows
from interp_audit.models.chat import split_chat
from interp_audit.models.tokenizer import Tokenizer
from tests.helpers.model_factory import VOCABULARY, get_tokenizer

SYSTEM, USER = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
INLINE = {"role": "assistant", "content": "<think>\nR\n</think>\n\nA"}
KEYED = ANSWER | {"reasoning_content": "R"}
TOOLS = [{"type": "function", "function": {"name": "locate"}}]
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "locate", "arguments": '{"a": 1}'}}],
}


def create_template(user="{{ m.content }}", reply="{{ m.content }}", prefill="", start=""):
    return (
        start + "{% for m in messages %}"
        "{% if m.role == 'user' %}<u>" + user + "</u>"
        "{% elif m.role == 'assistant' %}<a>" + reply + "</a>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<a>" + prefill + "{% endif %}"
    )


BASIC = create_template()
MOVES_SYSTEM = create_template(
    user="{% if loop.last %}{{ messages[0].content }}:{% endif %}{{ m.content }}",
    reply=" {{ m.content }}",
)
STRIPS_REASONING = create_template(reply="{{ m.content.split('</think>')[-1] }}")
OPENS_THINK_TAG = create_template(
    reply="{{ m.content.split('</think>')[-1] }}", prefill="<think>\n"
)
READS_KEY = create_template(
    reply="<think>{{ m.reasoning_content }}</think>{{ m.content }}", prefill="<think>"
)
HAS_SWITCH = create_template(
    reply="<off>{{ m.content }}", prefill="{{ '<off>' if enable_thinking is false else '<on>' }}"
)
ALWAYS_OPENS_REPLY = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"
)
DATED = create_template(start="{{ strftime_now('%Y-%m-%d') }}")


def create_tool_template(arguments):
    call = "m.tool_calls[0].function"
    reply = "{{ " + call + ".name + " + call + arguments + " }}"
    return create_template(reply=reply, start="{{ tools[0].function.name if tools }}")


def split_row(template, messages, **columns):
    backend = copy.copy(get_tokenizer())
    backend.chat_template = template
    [row], _ = read_rows([{"messages": messages, **columns}])
    return split_chat(row, Tokenizer(backend, "tiny", 160, VOCABULARY))


@pytest.mark.parametrize(
    ("template", "messages", "prompt", "scored"),
    [
        (BASIC, [USER, ANSWER, USER, ANSWER], "<u>Q</u><a>A</a><u>Q</u><a>", "A</a>"),
        (BASIC, [USER, KEYED], "<u>Q</u><a>", INLINE["content"] + "</a>"),
        (MOVES_SYSTEM, [SYSTEM, USER, ANSWER], "<u>S:Q</u><a>", " A</a>"),
        (
            MOVES_SYSTEM,
            [SYSTEM, USER, ANSWER, USER, ANSWER],
            "<u>Q</u><a> A</a><u>S:Q</u><a>",
            " A</a>",
        ),
        (STRIPS_REASONING, [USER, INLINE], "<u>Q</u><a>", INLINE["content"] + "</a>"),
        (OPENS_THINK_TAG, [USER, INLINE], "<u>Q</u><a><think>\n", "R\n</think>\n\nA</a>"),
        (OPENS_THINK_TAG, [USER, KEYED], "<u>Q</u><a><think>\n", "R\n</think>\n\nA</a>"),
        (OPENS_THINK_TAG, [USER, ANSWER], "<u>Q</u><a><think>\n", "A</a>"),
        (READS_KEY, [USER, INLINE], "<u>Q</u><a><think>", "R</think>A</a>"),
        (READS_KEY, [USER, ANSWER], "<u>Q</u><a><think></think>", "A</a>"),
        (HAS_SWITCH, [USER, ANSWER], "<u>Q</u><a><off>", "A</a>"),
        (ALWAYS_OPENS_REPLY, [USER, ANSWER], "<user>Q<end><assistant>", "A<end>"),
        (DATED, [USER, ANSWER], "2024-07-26<u>Q</u><a>", "A</a>"),
    ],
)
def test_prompt_is_the_generation_prompt_and_only_the_reply_is_scored(
    template, messages, prompt, scored
):
    assert split_row(template, messages) == (prompt, scored)


@pytest.mark.parametrize("arguments", [".arguments", ".arguments | tojson"])
def test_tool_call_arguments_are_converted_to_the_form_that_the_template_accepts(arguments):
    actual = split_row(create_tool_template(arguments), [USER, CALL], tools=TOOLS)
    assert actual == ("locate<u>Q</u><a>", 'locate{"a": 1}</a>')


def test_tool_call_ids_are_generated_for_a_template_that_requires_them():
    template = (
        "{% for m in messages %}"
        "{% set id = m.tool_calls[0].id if m.tool_calls else m.tool_call_id %}"
        "{% if (m.tool_calls or m.role == 'tool') and (not id or id | length != 9) %}"
        "{{ raise_exception('invalid id') }}{% endif %}"
        "<{{ m.role }}>{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}{{ id }}."
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    actual = split_row(template, [USER, CALL, {"role": "tool", "content": "R"}, ANSWER])
    assert actual == ("<user>Q.<assistant>locatecall00000.<tool>Rcall00000.<assistant>", "A.")
    with pytest.raises(ia.InputError, match="invalid id"):
        split_row(template, [USER, CALL])


def test_row_sets_template_variables():
    variables = {"enable_thinking": True}
    prompt, _ = split_row(HAS_SWITCH, [USER, ANSWER], chat_template_kwargs=variables)
    assert prompt.endswith("<on>")


@pytest.mark.parametrize(
    ("messages", "columns", "message"),
    [
        ([SYSTEM, USER, ANSWER], {}, "omits a system message"),
        ([USER, ANSWER], {"tools": TOOLS}, "omits the tools"),
        ([USER, CALL], {}, "omits a tool call"),
        ([USER, ANSWER], {"chat_template_kwargs": {"chat_template": "x"}}, "not a chat template"),
    ],
)
def test_content_that_the_template_would_omit_is_rejected(messages, columns, message):
    with pytest.raises(ia.InputError, match=message):
        split_row(BASIC, messages, **columns)
