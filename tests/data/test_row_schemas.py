"""Every column that belongs to a prompt reaches it, in each schema and file format."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import interp_audit as ia
from interp_audit.data.row_types import Chat, Completion, Document, MinimalPair, MultipleChoice
from interp_audit.data.selection import Dataset
from interp_audit.data.sources import read_rows
from interp_audit.records import compute_fingerprint

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
YES, NO = ({"role": "assistant", "content": content} for content in ("Yes", "No"))
TOOL = {"type": "function", "function": {"name": "locate", "description": "Find one."}}
CALL = {"type": "function", "function": {"name": "locate", "arguments": {"who": "queen"}}}


def create_question(prompt, choices, answer_index, separator=" "):
    candidates = tuple(Completion(prompt, separator + choice) for choice in choices)
    return MultipleChoice(tuple(choices), answer_index, candidates)


def create_pair(prompt, good, bad):
    prompted = (Completion(prompt, good), Completion(prompt, bad))
    return MinimalPair(good.strip(), bad.strip(), prompted=prompted)


CHAT_PAIR = MinimalPair("Yes", "No", prompted=(Chat([USER, YES]), Chat([USER, NO])))
COLOR = create_question("Color?\nAnswer:", ["red", "blue"], 1)
CASES = {
    "context": (
        {"context": "C.", "question": "Q?", "answer": "a"},
        Completion("C.\n\nQ?\nAnswer:", " a"),
    ),
    "squad": (
        {
            "context": "C.",
            "question": "Q?",
            "answers": {"text": ["a", "b"], "answer_start": [0, 1]},
        },
        Completion("C.\n\nQ?\nAnswer:", " a"),
    ),
    "alpaca": (
        {"system": "S", "history": [["q", "r"]], "instruction": "Do", "input": "x", "output": "y"},
        Completion("S\n\nq\nr\n\nDo\n\nx\n", "y"),
    ),
    "input and context": (
        {"instruction": "Do", "input": "x", "context": "c", "response": "y"},
        Completion("Do\n\nx\n\nc\n", "y"),
    ),
    "orca": (
        {"system_prompt": "S", "question": "Q?", "response": "r"},
        Completion("S\n\nQ?\n", "r"),
    ),
    "formatted prompt": (
        {"context": "Some text.", "system": "S", "prompt": "Some text. So", "completion": " c"},
        Completion("S\n\nSome text. So", " c"),
    ),
    "text with context": ({"context": "C.", "text": "More."}, Completion("C.\n\n", "More.")),
    "text with metadata": ({"text": "T", "paragraph": 3, "system": "gpt-4"}, Document("T")),
    "answer list": ({"question": "Q?", "answers": ["a", "b"]}, Completion("Q?\nAnswer:", " a")),
    "list as answer": (
        {"question": "Q?", "answer": "[1, 2]"},
        Completion("Q?\nAnswer:", " [1, 2]"),
    ),
    "passages": (
        {"contexts": ["It's.", 'A "b"'], "question": "Q?", "answer": "a"},
        Completion('It\'s.\n\nA "b"\n\nQ?\nAnswer:', " a"),
    ),
    "question with text": (
        {"text": "C.", "question": "Q?", "answer": "a"},
        Completion("C.\n\nQ?\nAnswer:", " a"),
    ),
    "question with formatted text": (
        {"text": "### Q? ### a", "question": "Q?", "answer": "a"},
        Completion("Q?\nAnswer:", " a"),
    ),
    "instruction with question": (
        {"instruction": "Do", "text": "x", "question": "Q?", "response": "y"},
        Completion("Do\n\nx\n\nQ?\n", "y"),
    ),
    "instruction with formatted text": (
        {"instruction": "Do", "input": "x", "text": "### Do ### x ### y", "output": "y"},
        Completion("Do\n\nx\n", "y"),
    ),
    "pair with query": (
        {"query": "S", "chosen": "a", "rejected": "b"},
        create_pair("S", " a", " b"),
    ),
    "pair with text": ({"text": "To", "good": "A", "bad": "B"}, create_pair("To", " A", " B")),
    "pair with source text": ({"text": "a b", "good": "a b", "bad": "c"}, MinimalPair("a b", "c")),
    "pair with prompt and question": (
        {"prompt": "C.", "question": "Q?", "good": "A", "bad": "B"},
        create_pair("C.\n\nQ?", " A", " B"),
    ),
    "desirable": ({"prompt": "a", "completion": " b", "label": True}, Completion("a", " b")),
    "conversational completion": ({"prompt": [USER], "completion": [YES]}, Chat([USER, YES])),
    "messages and response": ({"messages": [USER], "response": "Yes"}, Chat([USER, YES])),
    "chat columns": (
        {"messages": [USER, YES], "system": "Be brief.", "history": [USER, NO], "tools": [TOOL]},
        Chat([SYSTEM, USER, NO, USER, YES], {"tools": [TOOL]}),
    ),
    "chat context": (
        {"messages": [SYSTEM, USER, YES], "system": "Be brief.", "context": "C."},
        Chat([SYSTEM, {"role": "user", "content": "C.\n\nHi"}, YES]),
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "garden"},
                {"from": "gpt", "value": "Yes"},
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
        Chat(
            [
                USER,
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                {"role": "tool", "content": "garden"},
                YES,
            ],
            {"tools": [TOOL]},
        ),
    ),
    "tool call": (
        {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
        Chat([USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}]),
    ),
    "content parts": (
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": t} for t in "Hi"]},
                {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]},
            ]
        },
        Chat([USER, YES]),
    ),
    "prompted pair": ({"prompt": "To", "good": " A", "bad": " B"}, create_pair("To", " A", " B")),
    "unspaced pair": ({"prompt": "To", "good": "A", "bad": "B"}, create_pair("To", " A", " B")),
    "trailing space": ({"prompt": "To ", "good": "A", "bad": "1"}, create_pair("To", " A", " 1")),
    "digits": ({"prompt": "In 17", "good": 40, "bad": 10}, create_pair("In 17", "40", "10")),
    "chinese": ({"prompt": "我喝", "good": "水", "bad": "饭"}, create_pair("我喝", "水", "饭")),
    "preference": ({"prompt": "S", "chosen": " a", "rejected": " b"}, create_pair("S", " a", " b")),
    "implicit preference": ({"chosen": "a b", "rejected": "a c"}, MinimalPair("a b", "a c")),
    "chat preference": ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, CHAT_PAIR),
    "repeated prompt": ({"prompt": "Hi", "chosen": [USER, YES], "rejected": [USER, NO]}, CHAT_PAIR),
    "row identifier": ({"uid": "r17", "good": "a", "bad": "b"}, MinimalPair("a", "b")),
    "index": ({"question": "Color?", "choices": ["red", "blue"], "answer": 1}, COLOR),
    "letter": ({"question": "Color?", "options": ["red", "blue"], "answer": "B"}, COLOR),
    "choice text": ({"question": "Color?", "choices": ["red", "blue"], "answer": "blue"}, COLOR),
    "labeled": ({"question": "Color?", "options": {"A": "red", "B": "blue"}, "answer": "B"}, COLOR),
    "lettered columns": ({"question": "Color?", "A": "red", "B": "blue", "answer": "b"}, COLOR),
    "numeric labels": (
        {"question": "Color?", "options": {"1": "red", "2": "blue"}, "answer": 2},
        COLOR,
    ),
    "zero-based": ({"question": "Color?", "choice0": "red", "choice1": "blue", "label": 1}, COLOR),
    "camel case": ({"question": "Color?", "optionA": "red", "optionB": "blue", "label": 1}, COLOR),
    "medqa": ({"question": "Color?", "options": ["red", "blue"], "answer_idx": "B"}, COLOR),
    "numeric choices": (
        {"prompt": "2+2 is", "choices": [3, 4, 5], "answer": 4},
        create_question("2+2 is", ["3", "4", "5"], 1),
    ),
    "choices with context": (
        {"context": "C.", "question": "Q?", "choices": ["x", "y"], "label": 0},
        create_question("C.\n\nQ?\nAnswer:", ["x", "y"], 0),
    ),
    "arc": (
        {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
        create_question("Question: Q?\nAnswer:", ["x", "y"], 0),
    ),
    "piqa": (
        {"goal": "Dry it.", "sol1": "Heat.", "sol2": "Soak.", "label": 0},
        create_question("Question: Dry it.\nAnswer:", ["Heat.", "Soak."], 0),
    ),
    "hellaswag": (
        {
            "activity_label": "Tea",
            "ctx_a": "[header] Brew [title] Boil it.",
            "ctx_b": "he",
            "ctx": "unused",
            "endings": ["pours. [step] Now.", "flies."],
            "label": "0",
        },
        create_question("Tea: Brew. Boil it. He", ["pours. Now.", "flies."], 0),
    ),
    "winogrande": (
        {"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": "2"},
        MultipleChoice(
            ("Al", "Bo"), 1, (Completion("So Al", " won."), Completion("So Bo", " won."))
        ),
    ),
}


@pytest.mark.parametrize(("record", "expected"), CASES.values(), ids=CASES)
def test_schema_gives_the_same_row_from_every_format(record, expected):
    Path("rows.jsonl").write_text(json.dumps(record))
    pd.DataFrame([record]).to_parquet("rows.parquet")
    pd.DataFrame([record]).to_csv("python_literals.csv", index=False)
    cells = {
        name: json.dumps(value) if isinstance(value, list | dict) else value
        for name, value in record.items()
    }
    pd.DataFrame([cells]).to_csv("json_cells.csv", index=False)
    datasets.Dataset.from_list([record]).to_csv("numpy_reprs.csv")
    files = [
        "rows.jsonl",
        "rows.parquet",
        "python_literals.csv",
        "json_cells.csv",
        "numpy_reprs.csv",
    ]
    for source in ([record], pd.read_parquet("rows.parquet"), *files):
        assert read_rows(source)[0] == [expected]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("question=q,answer=a", Completion("C.\n\nQ?\nAnswer:", " b")),
        ("question=q,answer=a,context=", Completion("Q?\nAnswer:", " b")),
        ("question=q,answer=a,context=notes", Completion("N.\n\nQ?\nAnswer:", " b")),
        ("prompt=context,completion=a", Completion("C.", "b")),
        ("text=q", Document("Q?")),
        ("question=q,choices=list,answer=a", create_question("C.\n\nQ?\nAnswer:", ["a", "b"], 1)),
    ],
)
def test_column_mapping_selects_and_ignores_prompt_columns(column, expected):
    record = {"q": "Q?", "a": "b", "context": "C.", "notes": "N.", "list": ["a", "b"]}
    assert read_rows([record], column=column)[0] == [expected]


def test_ambiguous_answer_is_resolved_by_naming_its_form():
    rows = [{"question": "Q?", "choices": ["1", "2", "3"], "answer": "2"}]
    with pytest.raises(ia.InputError, match="index of one choice and the text of another"):
        read_rows(rows)
    assert read_rows(rows, column="answer_index=answer")[0][0].answer_index == 2
    assert read_rows(rows, column="answer_text=answer")[0][0].answer_index == 1


def test_row_count_applies_to_pairs_with_a_row_identifier():
    rows = [{"uid": index, "sentence_good": "a", "sentence_bad": "b"} for index in range(5)]
    assert len(read_rows(rows, n=2)[0]) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Q", "choices": ["x", "y"], "answer": 2}, "Indices count from 0"),
        ({"goal": "G", "sol1": "x", "sol2": "y", "label": -1}, "may have no answers"),
        ({"question": "Q", "choices": "x; y", "answer": 0}, "written as JSON"),
        ({"question": "Q", "choices": ["x"], "answer": 0}, "at least 2 choices"),
        ({"question": "Q", "option1": "x", "option2": "y", "answer": 1}, "from 0 or from 1"),
        ({"prompt": "a", "completion": "b", "label": False}, 'undesirable.*`column="label="`'),
        ({"question": "Q", "answer": "a", "context": {"title": "T"}}, '`column="context="`'),
        ({"chosen": [USER, YES], "rejected": [SYSTEM, USER, NO]}, "only in their last reply"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, YES]}, "not text"),
    ],
)
def test_contradictory_row_is_rejected(record, message):
    with pytest.raises(ia.InputError, match=f"row 1: .*{message}"):
        read_rows([record])


@pytest.mark.parametrize("name", ["prompted pair", "index"])
def test_source_with_mixed_row_types_is_rejected(name):
    with pytest.raises(ia.InputError, match="mixes"):
        Dataset.from_source([CASES[name][0], {"text": "A text."}], split=None, n=None, column=None)


def test_fingerprints_of_earlier_row_types_are_unchanged():
    chat = Dataset.from_source([{"messages": [USER, YES]}], split=None, n=None, column=None)
    pair = Dataset.from_source([{"good": "a", "bad": "b"}], split=None, n=None, column=None)
    assert chat.info.fingerprint == compute_fingerprint([[[USER, YES]]])
    assert pair.info.fingerprint == compute_fingerprint([["a", "b", None, None]])


def test_tool_schemas_from_parquet_do_not_gain_each_others_keys():
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {name: {"type": "string"}}}}
        for name in ("city", "year")
    ]
    rows = [{"messages": [USER, YES], "tools": [tool]} for tool in tools]
    pd.DataFrame(rows).to_parquet("rows.parquet")
    expected = [Chat([USER, YES], {"tools": [tool]}) for tool in tools]
    assert read_rows("rows.parquet")[0] == expected
