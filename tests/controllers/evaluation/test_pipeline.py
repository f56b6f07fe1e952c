"""Each failure is synthetic: a task's text is sampled from the model under known gates."""

import json
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest
import torch

import interp_audit as ia
from interp_audit.controllers.evaluation import answers
from interp_audit.controllers.evaluation.conditions import shuffle_gate_channels
from interp_audit.data.sources import read_sentences
from tests.helpers.controller_factory import (
    create_random_gates,
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.model_factory import create_word_model, encode_text
from tests.helpers.paths import FIXTURES
from tests.helpers.reference_forward import compute_nll, create_gate_edits, register_site_hook

LOW_CHANNEL_GATES = {(2, channel): 0.9 * (-1) ** channel for channel in range(16)}
HIGH_CHANNEL_GATES = {(2, channel + 16): gate for (_, channel), gate in LOW_CHANNEL_GATES.items()}
SENTENCES = read_sentences("sample")


@cache
def get_word_models():
    """Return a model and its wrapper whose tokens are words, so that samples retokenize exactly."""
    return create_word_model()


def scale_gates(gates, factor):
    return {location: factor * log_gate for location, log_gate in gates.items()}


def create_task(name, gates, true_gates=None, row_count=60):
    """Write a controller with `gates`, and sample rows under `true_gates`, by default `gates`."""
    reference_model, _ = get_word_models()
    true_path = write_controller_file("truth.pt", true_gates or gates, 5)
    edits = create_gate_edits(read_dense_gates(true_path))
    handles = [register_site_hook(reference_model, *edit) for edit in edits]
    torch.manual_seed(ord(name[0]))
    ids = torch.zeros(row_count, 1, dtype=torch.long)
    for _ in range(16):
        probabilities = reference_model(ids, use_cache=False).logits[:, -1].softmax(-1)
        probabilities = probabilities.index_fill(1, torch.tensor(0), 0)  # never the BOS token
        ids = torch.cat([ids, probabilities.multinomial(1)], 1)
    for handle in handles:
        handle.remove()
    rows = [" ".join(f"w{token}" for token in row[1:]) for row in ids.tolist()]
    return write_controller_file(f"{name}.pt", gates, 1), rows


def compose_tasks(*tasks, **options):
    """Evaluate the composition of `tasks`, and return the result and the verdicts by name."""
    files, data = zip(*tasks, strict=True)
    result = ia.compose(files, model=get_word_models()[1], data=data, **options)
    return result, {hypothesis.name: hypothesis.verdict for hypothesis in result.hypotheses}


def test_retention_matches_reference_forward_pass():
    a, b = create_task("a", LOW_CHANNEL_GATES), create_task("b", HIGH_CHANNEL_GATES)
    result, _ = compose_tasks(a, b, weights=[1, 0.5], out="c.pt")

    def compute_total_nll(path):
        edits = create_gate_edits(read_dense_gates(path)) if path else ()
        return sum(
            compute_nll(
                get_word_models()[0], (0, *(int(word[1:]) for word in text.split())), 1, edits
            )
            for text in b[1]
        )

    base_nll, task_nll, other_task_nll, composed_nll = map(
        compute_total_nll, [None, "b.pt", "a.pt", "c.pt"]
    )
    outcome = result.behaviour.outcome
    assert outcome("b", "composed").kept == pytest.approx(
        (base_nll - composed_nll) / (base_nll - task_nll), abs=1e-4
    )
    assert outcome("b", "a").nats_per_token == pytest.approx(other_task_nll / (60 * 16))
    assert outcome("b", "b").kept_interval == (1, 1)  # the bootstrap samples are paired
    assert outcome("b", "random gates").kept < outcome("b", "composed").kept
    assert ia.load_result(".").to_json() == result.to_json()
    ia.compose(["a.pt", "b.pt"], out="c.pt", force=True)
    assert [path.name for path in Path().glob("composition_report.*")] == [
        "composition_report.json"
    ]


def test_identical_tasks_reach_the_target_retention():
    result, verdicts = compose_tasks(
        create_task("a", LOW_CHANNEL_GATES), create_task("b", LOW_CHANNEL_GATES), weights=[0.5, 0.5]
    )
    assert "Every task retains at least 90% of its gain." in result.format_headlines()
    assert "supported" not in verdicts.values() and verdicts["exact answers"] == "not tested"


def test_gate_collision_is_diagnosed():
    result, verdicts = compose_tasks(
        create_task("a", LOW_CHANNEL_GATES), create_task("b", scale_gates(LOW_CHANNEL_GATES, -1))
    )
    assert "The largest cause is gate collision: without it, retention is 1.00" in " ".join(
        result.format_headlines()
    )
    assert (verdicts["negative transfer"], verdicts["saturation"]) == (
        "not supported",
        "not supported",
    )


def test_negative_transfer_is_diagnosed():
    result, verdicts = compose_tasks(
        create_task("a", scale_gates(LOW_CHANNEL_GATES, 0.6)), create_task("b", HIGH_CHANNEL_GATES)
    )
    assert "The largest cause is negative transfer" in " ".join(result.format_headlines())
    assert (verdicts["gate collision"], verdicts["saturation"]) == (
        "not supported",
        "not supported",
    )


def test_saturation_is_diagnosed():
    result, verdicts = compose_tasks(
        create_task("a", LOW_CHANNEL_GATES),
        create_task("b", LOW_CHANNEL_GATES),
        weights=[0.5, 0.5],
        max_log_gate=0.2,
    )
    assert "The largest cause is saturation" in " ".join(result.format_headlines())
    assert (verdicts["gate collision"], verdicts["negative transfer"]) == (
        "not supported",
        "not supported",
    )


def test_under_capacity_is_diagnosed_by_refitting():
    path, rows = create_task(
        "a", dict(list(LOW_CHANNEL_GATES.items())[:3]), true_gates=LOW_CHANNEL_GATES, row_count=200
    )
    result, verdicts = compose_tasks((path, rows[:50]), train=[rows], gates="24")
    assert verdicts["under-capacity"] == "supported"
    assert [row.gates for row in result.behaviour.capacity] == [3, 24]
    weak_path, _ = create_task(
        "a", scale_gates(LOW_CHANNEL_GATES, 0.1)
    )  # undertrained, not short of gates
    assert (
        compose_tasks((weak_path, rows[:50]), train=[rows], gates="17")[1]["under-capacity"]
        != "supported"
    )
    with pytest.raises(ia.InputError, match="requires `train`"):
        compose_tasks((weak_path, rows), gates="17")
    padded = LOW_CHANNEL_GATES | {(0, channel): 1e-4 for channel in range(32)}
    assert compose_tasks(create_task("b", padded))[1]["under-capacity"] == "not supported"


def test_swapped_data_is_diagnosed_as_prompt_mismatch():
    (a, rows_a), (b, rows_b) = (
        create_task("a", LOW_CHANNEL_GATES),
        create_task("b", scale_gates(LOW_CHANNEL_GATES, -1)),
    )
    result, verdicts = compose_tasks((a, rows_b), (b, rows_a))
    assert verdicts["prompt mismatch"] == "supported"
    assert result.behaviour.outcome("a", "composed").kept is None
    assert "controllers' order" in str(result)


def test_weight_search_finds_the_true_weights_on_disjoint_validation_rows():
    a, b = (
        create_task("a", LOW_CHANNEL_GATES, row_count=120),
        create_task("b", LOW_CHANNEL_GATES, row_count=120),
    )
    result, _ = compose_tasks(a, b, search=True, max_log_gate=3)
    assert sum(result.weights) == pytest.approx(1, abs=0.2)
    evaluation = result.behaviour
    assert evaluation.search.rows == [30, 30] and evaluation.outcome("a", "base").n == 90
    assert (
        evaluation.outcome("a", "given weights").kept
        < 0.9
        < evaluation.outcome("a", "composed").kept
    )
    with_validation, _ = compose_tasks(
        (a[0], a[1][:100]), (b[0], b[1][:100]), search=True, validation=[a[1], b[1]]
    )
    assert with_validation.behaviour.search.rows == [20, 20]


def test_training_rows_are_excluded_from_evaluation(model):
    fitted = ia.fit(model, SENTENCES[:20], validation=SENTENCES[20:30], steps=8)
    result = ia.compose(fitted, model=model, data=[SENTENCES[:50]])
    assert result.behaviour.outcomes[0].n == 30 and "20 rows" in result.notes[0]
    assert "was validated on 10 rows" in result.notes[1]
    assert "trained on 20 rows" in " ".join(ia.eval(model, SENTENCES[:50], controller=fitted).notes)
    with pytest.raises(ia.InputError, match="got 0 of the 20"):
        ia.compose(fitted, model=model, data=[SENTENCES[:20]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2+2=4\n#### 1,234\n#### 5", "1234"),
        ("so 10-3 = $7.50.", "7.5"),
        ("it is 9-3", "3"),
        ("#### -4", "-4"),
        ("#### $ 18.00 a day, 7 days", "18"),
        ("__import__('os')", None),
    ],
)
def test_parse_final_answer(text, expected):
    assert answers.parse_final_answer(text) == (expected and Decimal(expected))


@pytest.mark.parametrize(
    ("solved_count", "verdict"), [(0, "supported"), (1, "unclear"), (12, "not supported")]
)
def test_exact_answers_verdict_depends_on_solved_count(model, monkeypatch, solved_count, verdict):
    """The generated answers are scripted, since a random model solves nothing."""
    rows = [
        {"question": text, "answer": f"So it is.\n#### {i}"} for i, text in enumerate(SENTENCES)
    ]

    def generate_scripted_tokens(engine, prompts, *_):
        correct_count = solved_count if model.attachments() else 0
        texts = [
            f" {i if i < correct_count else 99}\nQuestion: 1?\n#### {i}"
            for i in range(len(prompts))
        ]
        return [list(encode_text(text)[1:]) for text in texts]

    monkeypatch.setattr(answers, "generate_tokens", generate_scripted_tokens)
    result = ia.compose(ia.fit(model, rows[40:], steps=8), model=model, data=[rows[:40]])
    assert [row.exact for row in result.behaviour.answers] == [
        0,
        solved_count / 40,
        solved_count / 40,
    ]
    assert result.hypotheses[-1].verdict == verdict


def test_shuffle_gate_channels_preserves_the_values_in_each_layer():
    controller = ia.Controller.load(write_controller_file("c.pt", create_random_gates(0), 0.5))
    before, after = controller.dense(), shuffle_gate_channels(controller, 0).dense()
    assert torch.equal(before.sort().values, after.sort().values) and not torch.equal(before, after)


@pytest.mark.parametrize("name", ["composition", "likelihood", "minimal_pairs"])
def test_result_of_format_version_1_loads_every_key(name):
    path = FIXTURES / f"{name}_v1.json"
    stored, loaded = json.loads(path.read_text()), json.loads(ia.load_result(path).to_json())
    assert {key: loaded[key] for key in stored} == stored


def test_training_texts_are_excluded_regardless_of_window_length(model):
    texts = [" ".join(SENTENCES[i : i + 2]) for i in range(0, 40, 2)]
    fitted = ia.fit(model, texts[:8], validation=texts[8:10], context=16, steps=4)
    assert ia.compose(fitted, model=model, data=[texts]).behaviour.outcomes[0].n == 12


def test_weight_search_is_skipped_when_task_gain_is_not_significant():
    zero_gain_task = (
        write_controller_file("idle.pt", {(0, 0): 0.0}),
        create_task("z", HIGH_CHANNEL_GATES)[1],
    )
    tasks = (
        create_task("a", LOW_CHANNEL_GATES),
        create_task("b", scale_gates(LOW_CHANNEL_GATES, -1)),
        zero_gain_task,
    )
    result, _ = compose_tasks(*tasks, search=True)
    assert result.weights == [1, 1, 1] and "search was skipped" in " ".join(result.notes)
    assert "The largest cause is gate collision" in " ".join(result.format_headlines())
    assert compose_tasks(zero_gain_task)[1]["prompt mismatch"] == "unclear"
    with pytest.raises(ia.InputError, match="The tasks are a, b, idle"):
        result.behaviour.outcome("a.pt", "composed")


def test_task_names_differ_from_each_other_and_from_reserved_conditions():
    task = create_task("a", LOW_CHANNEL_GATES, row_count=8)
    result, _ = compose_tasks(task, task, create_task("base", HIGH_CHANNEL_GATES, row_count=8))
    assert result.behaviour.tasks == ["a (1)", "a (2)", "base (3)"]
