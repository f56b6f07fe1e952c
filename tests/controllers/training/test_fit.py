from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import interp_audit as ia
from interp_audit.controllers.training import trainer
from interp_audit.controllers.training.attention_sinks import AttentionSinkGuard
from interp_audit.controllers.training.optimizer import FTRLState
from interp_audit.data.sources import read_sentences
from tests.helpers.controller_factory import (
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.model_factory import LAYERS, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import (
    compute_nll,
    create_gate_edits,
    get_blocks,
    register_site_hook,
)

SENTENCES = read_sentences("sample")


def compute_reference_nll(reference_model, texts, controller_path=None):
    """Return the loss per token of the transformers model, with an optional controller file."""
    edits = create_gate_edits(read_dense_gates(controller_path)) if controller_path else ()
    sequences = list(map(encode_text, texts))
    total_nll = sum(compute_nll(reference_model, ids, 1, edits) for ids in sequences)
    return total_nll / sum(len(ids) - 1 for ids in sequences)


@pytest.fixture
def training_spy(monkeypatch):
    """Record each training batch in `batches`, and raise Ctrl-C at `interrupt_step`, if set."""
    spy = SimpleNamespace(batches=[], interrupt_step=None)
    score_sequences = trainer.score_sequences

    def record_and_score(engine, sequences, grad=False, **options):
        if grad:
            spy.batches.append(sequences)
            if len(spy.batches) == spy.interrupt_step:
                raise KeyboardInterrupt
        return score_sequences(engine, sequences, grad, **options)

    monkeypatch.setattr(trainer, "score_sequences", record_and_score)
    return spy


def collect_prompts(sequences):
    return {sequence.ids[: sequence.target_start] for sequence in sequences}


def test_fit_lowers_test_loss_and_reports_reference_losses(any_family):
    reference_model, model = any_family
    weights = [weight.clone() for weight in model.parameters()]
    validation_texts = SENTENCES[:10]
    test_texts = SENTENCES[10:30]
    result = ia.fit(
        model, SENTENCES[30:], validation=validation_texts, gates=25, steps=6, out="c.pt"
    )
    assert result.base_nll == pytest.approx(
        compute_reference_nll(reference_model, validation_texts), abs=1e-5
    )
    assert result.nll == pytest.approx(
        compute_reference_nll(reference_model, validation_texts, "c.pt"), abs=1e-5
    )
    assert compute_reference_nll(reference_model, test_texts, "c.pt") < compute_reference_nll(
        reference_model, test_texts
    )
    gates = read_dense_gates("c.pt")
    assert gates.count_nonzero() == result.gates == 25 and gates.abs().max() <= 0.05
    assert (result.stopped, result.checks[-1].step) == ("steps", 6)
    assert all(map(torch.equal, weights, model.parameters())) and not model.attachments()


def test_optimizer_finds_a_synthetic_sparse_optimum():
    optimum = torch.zeros(3, 32, dtype=torch.float64).put_(
        torch.tensor([5, 40, 77]), torch.tensor([0.3, -0.1, 0.9]).double()
    )
    state = FTRLState.create_initial(3, 32, gate_count=3, max_log_gate=0.5)
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        state = state.apply_gradient(
            20 * (state.log_gates - optimum) + 0.3 * torch.randn(3, 32, generator=generator)
        )
    torch.testing.assert_close(state.log_gates, optimum.clamp(-0.5, 0.5), atol=0.02, rtol=0)
    assert state.gate_indices.tolist() == [77, 5, 40]


def test_fit_reaches_90_percent_of_the_gain_of_full_batch_adam(reference_model, model):
    train, validation_texts = SENTENCES[:100], SENTENCES[100:130]
    batch = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(encode_text(text)) for text in train], True, -100
    )
    raw = torch.zeros(LAYERS, 32, requires_grad=True)
    optimizer = torch.optim.Adam([raw], 0.3)
    for _ in range(25):
        optimizer.zero_grad()
        handles = [
            register_site_hook(reference_model, *edit)
            for edit in create_gate_edits(0.05 * raw.tanh())
        ]
        reference_model(batch.clamp(min=0), labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        for handle in handles:
            handle.remove()
    gates = {
        divmod(index, 32): 0.0499 * value
        for index, value in enumerate(raw.tanh().flatten().tolist())
    }
    reference_gain = compute_reference_nll(
        reference_model, validation_texts
    ) - compute_reference_nll(
        reference_model, validation_texts, write_controller_file("r.pt", gates)
    )
    result = ia.fit(model, train, validation=validation_texts)
    assert result.gain > 0.9 * reference_gain > 0
    assert (result.gates, result.stopped) == (96, "converged")
    assert "only 96 channels" in result.notes[0]


def test_validation_rows_and_their_duplicates_are_not_trained_on(model, training_spy, monkeypatch):
    validation_sequences = []
    split_train_validation = trainer.split_train_validation

    def split_and_record(*arguments):
        train, validation = split_train_validation(*arguments)
        validation_sequences.extend(validation)
        return train, validation

    monkeypatch.setattr(trainer, "split_train_validation", split_and_record)
    rows = [{"prompt": text, "completion": end} for text in SENTENCES[:24] for end in (" a", " b")]
    ia.fit(model, rows, steps=10)
    trained_prompts = collect_prompts(chain.from_iterable(training_spy.batches))
    assert len(trained_prompts) == 21
    assert len(validation_sequences) == 6
    assert not trained_prompts & collect_prompts(validation_sequences)

    training_spy.batches.clear()
    ia.fit(model, SENTENCES[:5], validation=SENTENCES[3:9], steps=2)
    trained_ids = {sequence.ids for sequence in chain.from_iterable(training_spy.batches)}
    assert trained_ids == set(map(encode_text, SENTENCES[:3]))


def test_gates_are_zero_when_no_step_lowers_validation_loss(model):
    """Training raises one token's probability at the cost of the validation token's."""
    top_token = model("The")[0, -1].argmax().item()
    train = [{"prompt": "The", "completion": " end"}]
    result = ia.fit(
        model,
        train * 3,
        validation=[f"The{model.to_string([top_token])}"],
        layers="2",
        max_log_gate=3,
        out="c.pt",
    )
    assert min(check.nll for check in result.checks[1:]) > result.base_nll
    assert result.nll == result.base_nll and not read_dense_gates("c.pt").any()
    assert "No step lowered the loss" in str(result)


def test_keyboard_interrupt_saves_the_best_gates(reference_model, model, training_spy):
    training_spy.interrupt_step = 4
    result = ia.fit(model, SENTENCES[10:], validation=SENTENCES[:10], out="c.pt")
    assert (result.stopped, result.best_step) == ("interrupted", 3) and not model.attachments()
    assert compute_reference_nll(reference_model, SENTENCES[:10], "c.pt") == pytest.approx(
        result.nll, abs=1e-5
    )


def test_fit_preserves_a_synthetic_attention_sink(monkeypatch):
    """Layer 1's MLP gives the first token a large norm, from a channel that only that token has."""
    reference_model = create_model("llama")
    reference_model.model.embed_tokens.weight[:, 0] = 0
    reference_model.model.embed_tokens.weight[0, 0] = 50
    for weight in (
        get_blocks(reference_model)[0].self_attn.o_proj.weight,
        get_blocks(reference_model)[0].mlp.down_proj.weight,
    ):
        weight[0] = 0
    mlp = get_blocks(reference_model)[1].mlp
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight[0] = torch.eye(32)[0]
    mlp.down_proj.weight[1, 0] = 20
    model = wrap_model(reference_model)
    guard = AttentionSinkGuard(model.engine, encode_text(SENTENCES[0]))
    sink_removing_gates = -5.0 * torch.eye(32)[0]
    with model.attached(ia.Scale(ia.Site("resid", 0), sink_removing_gates)):
        assert not guard.are_sinks_preserved()
    assert guard.are_sinks_preserved() and guard.formation_layer == 1
    apply_gradient = FTRLState.apply_gradient

    def apply_gradient_and_remove_sink(state, gradient):
        """Make every step with a gradient in layer 0 remove the sink."""
        next_state = apply_gradient(state, gradient)
        next_state.log_gates[0] += sink_removing_gates * gradient[0].any()
        return next_state

    monkeypatch.setattr(FTRLState, "apply_gradient", apply_gradient_and_remove_sink)
    result = ia.fit(model, "sample", steps=3)
    assert result.gain > 0 and not result.controller.dense()[:2].any()


def test_outlier_gradient_is_clipped():
    state = FTRLState.create_initial(1, 4, 4, 0.05).apply_gradient(torch.ones(1, 4))
    assert state.apply_gradient(torch.full((1, 4), 200.0)).squared_gradient_sum.tolist() == [
        [5.0] * 4
    ]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [("0,2", {0, 2}), ("1-2", {1, 2}), (-1, {2}), (range(2), {0, 1}), (0, {0})],
)
def test_gates_are_restricted_to_the_selected_layers(model, layers, expected):
    with torch.no_grad():
        result = ia.fit(model, "sample", layers=layers, steps=2)
    assert set(result.controller.layers.tolist()) == expected and result.nll < result.base_nll


def test_seed_determines_the_controller(model):
    first, repeated, other_seed = (
        ia.fit(model, "sample", steps=3, seed=seed).controller.fingerprint for seed in (1, 1, 2)
    )
    assert first == repeated != other_seed


def test_mbpp_uses_its_train_and_validation_splits(model):
    task = {"code": "return 1", "test_list": ["assert f()"]}
    rows = [task | {"text": f"Task {i}", "task_id": i} for i in [11, 12, 511, 512, 601, 602, 603]]
    result = ia.fit(model, iter(rows), steps=1)
    assert (result.training_rows, result.validation_rows) == (3, 2)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ("sample", {"layers": "0-3"}, "from 0 to 2"),
        ("sample", {"layers": "2-1"}, "from 0 to 2"),
        ("sample", {"layers": ""}, "from 0 to 2"),
        ("sample", {"gates": 0}, "`gates` must be an integer of at least 1"),
        ("sample", {"max_log_gate": float("nan")}, "`max_log_gate` must be above 0"),
        ("sample", {"validation": "sample"}, "Every training row"),
        ("t.txt", {"out": "t.txt", "force": True}, "also an input"),
        ("sample", {"out": "t.txt"}, "exists"),
        ("t.txt", {}, "at least 2 distinct rows"),
        ([{"good": "a", "bad": "b"}], {}, "minimal pairs"),
    ],
)
def test_invalid_arguments_raise(model, train, options, message):
    Path("t.txt").write_text("One line\nOne line")
    with pytest.raises(ia.InputError, match=message):
        ia.fit(model, train, **options)


def test_single_prompt_and_single_long_text_can_be_split_for_validation(model):
    rows = [{"prompt": "A fact:\n", "completion": text} for text in SENTENCES[:40]]
    assert ia.fit(model, rows, steps=1).validation_rows == 5
    assert ia.fit(model, rows[:30], validation=rows[30:], steps=1).training_rows == 30
    assert ia.fit(model, [" ".join(SENTENCES[:40])], steps=2).gain > 0


@pytest.mark.usefixtures("gpu")
def test_fit_and_generate_on_gpu(reference_model):
    model = wrap_model(reference_model, device="cuda")
    result = ia.fit(model, SENTENCES[10:], validation=SENTENCES[:10], steps=4, out="c.pt")
    assert result.nll == pytest.approx(
        compute_reference_nll(reference_model, SENTENCES[:10], "c.pt"), abs=1e-4
    )
    texts = [
        ia.generate(device_model, "The cat", controller="c.pt", max_new_tokens=6).text
        for device_model in (model, wrap_model(reference_model, device="cpu"))
    ]
    assert result.gain > 0 and texts[0] == texts[1]
