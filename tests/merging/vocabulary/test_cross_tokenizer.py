"""Merges and audits of parents whose tokenizers differ."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import interp_audit as ia
from interp_audit.merging.recipe import CROSS_TOKENIZER_ALIASES
from tests.helpers.languages import (
    CALIBRATION_OPTIONS,
    ENGLISH,
    OTHER,
    TEXTS,
    compute_nats_per_byte,
    train_tokenizer,
)
from tests.helpers.model_factory import create_model, encode_text, save_checkpoint
from tests.helpers.reference_forward import compute_logits
from tests.helpers.synthetic import load_exported_model


def train_language_model(tokenizer, texts, seed):
    """Train a tiny GPT-2 on `texts` for 120 steps."""
    bos_id, eos_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    config = create_model("gpt2", vocab_size=384, bos_token_id=bos_id, eos_token_id=eos_id).config
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval()
    sentences = tokenizer(texts, add_special_tokens=False)["input_ids"]
    token_ids = torch.tensor([token for ids in sentences for token in (bos_id, *ids, eos_id)])
    windows = token_ids.unfold(0, 32, 1)[token_ids[:-31] == bos_id]
    optimizer = torch.optim.Adam(model.parameters(), 8e-3)
    for batch in windows[torch.randint(len(windows), (120, 16))]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """The checkpoint directories of one model per language."""
    root = tmp_path_factory.mktemp("languages")
    for seed, (language, texts) in enumerate(TEXTS.items()):
        tokenizer = train_tokenizer(language)
        train_language_model(tokenizer, texts, seed).save_pretrained(root / language)
        tokenizer.save_pretrained(root / language)
    return [str(root / language) for language in TEXTS]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("method", ["vocab", "union", "auto"])
def test_merge_with_a_copy_whose_token_ids_are_shuffled_recovers_the_model(architecture, method):
    model = create_model(architecture)
    save_checkpoint(model, "a")
    token_ids = encode_text(ENGLISH[0])
    expected = compute_logits(model, token_ids)[:, :592].log_softmax(-1)
    order = torch.randperm(592, generator=torch.Generator().manual_seed(0))
    for matrix in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        matrix[order] = matrix[:592].clone()
    save_checkpoint(model, "b")
    tokenizer_file = Path("b/tokenizer.json")
    definition = json.loads(tokenizer_file.read_text())
    vocabulary = definition["model"]["vocab"]
    definition["model"]["vocab"] = {token: int(order[index]) for token, index in vocabulary.items()}
    for entry in definition["added_tokens"]:
        entry["id"] = int(order[entry["id"]])
    tokenizer_file.write_text(json.dumps(definition))
    ia.merge(["a", "b"], method=method, out="merged", **CALIBRATION_OPTIONS)
    merged = load_exported_model("merged")
    actual = compute_logits(merged, token_ids)[:, :592].log_softmax(-1)
    assert merged.config.vocab_size == 600
    assert (actual - expected).abs().max() < 1e-5


def test_vocab_averages_embeddings_by_token_and_m0_by_index(parents):
    a, b = (load_exported_model(directory).transformer.wte.weight for directory in parents)
    ids_a, ids_b = (train_tokenizer(language).get_vocab() for language in TEXTS)
    shared_tokens = ids_a.keys() & ids_b.keys()
    by_token = a.clone()
    for token in shared_tokens:
        by_token[ids_a[token]] = (a[ids_a[token]] + b[ids_b[token]]) / 2
    for method, expected in {"M1a_vocab_avg": by_token, "M0_naive_avg": (a + b) / 2}.items():
        merged = ia.merge(parents, method=method, out=method, **CALIBRATION_OPTIONS)
        actual = load_exported_model(method).transformer.wte.weight
        assert torch.allclose(actual, expected, atol=1e-6)
        assert merged.vocab_overlap == len(shared_tokens) / len(ids_a)
        headline = merged.report.format_headlines()[0]
        assert "of the text of other is unknown to the merge" in headline
        assert headline.count("is unknown") == 1  # the parents' rows are marked too
        assert list(merged.report.tables()) == ["tokenizers", "held-back_text"]


def test_each_step_lowers_the_loss_of_the_union(parents):
    datasets = [texts[:30] for texts in TEXTS.values()]
    floors = list(map(compute_nats_per_byte, parents, datasets))
    excess = {}
    for method in ("union", "union+rotate", "union+rotate+select", "union+distill"):
        training = {"steps": 30, "tokens": 30000} if "distill" in method else {}
        merged = ia.merge(parents, method=method, out=method, **CALIBRATION_OPTIONS | training)
        losses = [compute_nats_per_byte(method, texts) for texts in datasets]
        evaluated = [ia.eval(merged, texts).nats_per_byte for texts in datasets]
        assert evaluated == pytest.approx(losses, abs=1e-5)
        excess[method] = sum(losses) - sum(floors)
    assert excess["union+rotate+select"] < excess["union+rotate"] < excess["union"]
    assert max(excess["union+rotate+select"], excess["union+distill"]) < excess["union"] * 0.7
    assert ia.eval(merged.control, datasets[0]).unk_rate == 0


def test_aligners_recover_a_known_permutation_across_tokenizers(parents):
    """The second parent is the first with permuted channels, and with its token ids reversed."""
    model = load_exported_model(parents[0]).requires_grad_(False)
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    for name, weight in model.named_parameters():
        if ("c_attn" in name or "c_fc" in name) and weight.ndim == 2:
            weight.copy_(weight[order])
        elif weight.shape[-1] == 32:
            weight.copy_(weight[..., order])
    tokenizer = train_tokenizer("english")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    regular_ids = slice(3, len(vocabulary))  # the special tokens keep their ids
    vocabulary[regular_ids] = vocabulary[regular_ids][::-1]
    model.transformer.wte.weight[regular_ids] = model.transformer.wte.weight[regular_ids].flip(0)
    model.save_pretrained("b")
    tokenizer.save_pretrained("b")
    Path("b/tokenizer.json").write_text(json.dumps(definition))
    floor = compute_nats_per_byte(parents[0], ENGLISH[:9])
    for method, calibration in [
        ("M1b", [ENGLISH, ENGLISH]),
        ("vocab+permute", None),
        ("M1e_vocab_orth_forced", [ENGLISH, ENGLISH]),
        ("M1g_emb_procrustes", None),
        ("M1h_emb_proc_units", None),
    ]:
        options = CALIBRATION_OPTIONS | {"calibration": calibration}
        ia.merge([parents[0], "b"], method=method, out=method, **options)
        assert compute_nats_per_byte(method, ENGLISH[:9]) == pytest.approx(floor, abs=2e-3), method


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "average"}, "different tokenizers.*union or vocab"),
        ({"method": "M4_perm_repair"}, "does not apply"),
        ({"method": "vocab+refit"}, "Use 'union' instead of 'vocab'"),
        ({"method": "union+learned"}, "'learned' requires a single tokenizer"),
        ({"method": "embed"}, "requires the step 'vocab' or 'union'"),
        ({"calibration": [ENGLISH, OTHER[1:]]}, "equal numbers of rows.*228.*227"),
    ],
)
def test_options_that_do_not_apply_across_tokenizers_are_rejected(parents, options, message):
    with pytest.raises(ia.InputError, match=message):
        ia.merge(parents, **options)


def test_parallel_texts_that_may_be_misaligned_are_rejected(parents):
    Path("a.txt").write_text("\n".join([*ENGLISH[:5], "", *ENGLISH[6:20]]))
    Path("b.txt").write_text("\n".join([*OTHER[:9], "", *OTHER[10:20]]))
    with pytest.raises(ia.InputError, match="different positions, first at line 6"):
        ia.merge(parents, method="M1b", calibration=["a.txt", "b.txt"])
    with pytest.raises(ia.InputError, match="equal numbers of rows"):
        ia.merge(parents, method="M1b", calibration=[ENGLISH, OTHER[1:]], n=20)


def test_audit_runs_every_cross_tokenizer_method_in_both_directions(parents):
    ia.merge(parents, method="union", out="joint", **CALIBRATION_OPTIONS)
    datasets = [texts[:9] for texts in TEXTS.values()]
    minimal_pairs = [
        [{"good": text, "bad": text[::-1]} for text in texts[:8]] for texts in TEXTS.values()
    ]
    result = ia.audit(
        parents,
        methods=["M0_naive_avg", *CROSS_TOKENIZER_ALIASES, "union", "ties"],
        joint="joint",
        data=datasets,
        minimal_pairs=minimal_pairs,
        calibration=[ENGLISH[9:60], OTHER[9:60]],
        tokens=512,
        out="run",
    )
    records = {(record.a, record.method): record for record in result.records}
    assert len(records) == 22
    assert "unknown to english" in result.format_headlines()[0]
    assert {record.status for record in result.records if record.method != "ties"} == {"done"}
    floors = list(map(compute_nats_per_byte, parents, datasets))
    joint_excess = [
        compute_nats_per_byte("joint", texts) - floor
        for texts, floor in zip(datasets, floors, strict=True)
    ]
    assert records["english", "union"].delta_floor == pytest.approx(sum(joint_excess) / 2, abs=1e-5)
    joint_scores = [score.delta_floor for score in result.models if score.role == "joint"]
    assert joint_scores == pytest.approx(joint_excess, abs=1e-5)
    # The other language is unknown to the English tokenizer, so it is excluded from every mean.
    ia.merge(parents, method="vocab", out="vocab", **CALIBRATION_OPTIONS)
    vocab_record = records["english", "vocab"]
    expected = compute_nats_per_byte("vocab", ENGLISH[:9]) - floors[0]
    assert vocab_record.delta_floor == pytest.approx(expected, abs=1e-5)
    assert vocab_record.marked
    summary = {row.method: (row.n, row.marked) for row in result.summary}
    assert (summary["vocab"], summary["union"]) == ((1, 1), (2, 0))
    assert records["english", "union"].rescue is None
    assert records["other", "union"].rescue
    parent_scores = [score for score in result.models if score.role == "parent"]
    assert sum(score.accuracy is not None for score in parent_scores) == 4
    assert result.build_sections()[0].title == "Tokenizers"
    assert ia.report("run").records == result.records


def test_audit_never_reports_one_language_as_another(parents):
    options = {"tokens": 512, "n": 4, "methods": "average,rotate"}
    with pytest.raises(ia.InputError, match="`minimal_pairs` needs one per model too"):
        ia.audit(parents, data=[ENGLISH, OTHER], minimal_pairs="sample-pairs", **options)
    result = ia.audit(parents, **options)
    assert any("only sample is scored" in note for note in result.notes)
    rotate_statuses = {record.status for record in result.records if record.method == "rotate"}
    assert rotate_statuses == {"not applicable"}
    [group] = ia.audit([parents[0]] * 2, joint=parents[1], **options).groups
    assert group.unit == "nats/byte"
