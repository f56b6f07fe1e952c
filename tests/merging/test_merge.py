"""The `merge` and `align` commands, and the models that the Python functions return."""

import copy
import json
from pathlib import Path

import pytest
import rich.pretty
import torch
from huggingface_hub import ModelCard
from IPython.core.formatters import DisplayFormatter
from transformers import AutoTokenizer

import interp_audit as ia
from interp_audit.models import devices
from tests.helpers.cli_runner import run_command_in_process
from tests.helpers.model_factory import (
    FAMILIES,
    create_model,
    get_tokenizer,
    save_checkpoint,
    wrap_model,
)
from tests.helpers.synthetic import (
    SMALL_CALIBRATION,
    compute_max_log_prob_difference,
    load_exported_model,
)

JSON_FLAGS = "--tokens 1024 --context 16 --json"


def run_command_line(line):
    return run_command_in_process(*line.split())


def test_merge_command_prints_the_saved_record_as_json(parent_directories):
    process = run_command_line(f"merge a b --out out {JSON_FLAGS}")
    assert process.returncode == 0
    printed = json.loads(process.stdout)
    assert printed["method"].startswith("rotate")
    assert len(printed["kl_to_parents"]) == 2
    assert ia.load_result("out").model_dump(mode="json") == printed


def test_align_command_exports_an_equivalent_model(parent_directories):
    process = run_command_line(f"align a b --method permute --out out {JSON_FLAGS}")
    assert json.loads(process.stdout)["max_logprob_error"] < 1e-4
    aligned, original = load_exported_model("out/b"), load_exported_model("b")
    assert compute_max_log_prob_difference(aligned, original) < 1e-4


def test_merge_command_prints_the_method_and_the_relation(parent_directories):
    process = run_command_line("merge a b --method M0_naive_avg --out out")
    assert "The method is average." in process.stdout
    assert "trained independently" in process.stdout
    assert "Model: out" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a", "two or more"),
        ("a b --method blend", "Unknown step 'blend'"),
        ("a b --method refit+rotate", "rotate must come before refit"),
        ("a b --method permute+rotate", "both permute and rotate"),
        ("a b --method rotate+ties --base a", "basis of their base model"),
        ("a b --method auto+refit", "selects its own aligner and correction"),
        ("a b --method rotate+polish", "requires correction 'refit' or 'select'"),
        ("a b --method slerp+refit", "requires operator 'average', got 'slerp'"),
        ("a b --method ties", "needs --base"),
        ("a b --method ties --base a", "b is not a fine-tune of a (3)"),
        ("a b --method average --base a", "takes no --base"),
        ("a b --method average --density 0.5", "takes no --density"),
        ("a a --method ties --base a --density 0", "--density must be above 0"),
        ("a b --method average --calibration sample", "uses no text"),
        ("a b --weights 1", "one finite number per model (2 in all"),
        ("a b --weights 1,nan", "one finite number per model (2 in all"),
        ("a b --weights 1,-1", "--weights must be non-negative"),
        ("a a --method task-arithmetic+repair --base a --weights 1,-1", "must be non-negative"),
        ("a b --steps 5", "takes no --steps"),
        ("a b --weights 0,0", "not all zero"),
        ("a b --n 5", "apply only to --calibration"),
        ("a b --calibration missing.txt", "no file or directory"),
        ("a missing", "not a checkpoint directory"),
    ],
)
def test_invalid_input_exits_with_status_2(parent_directories, arguments, message):
    process = run_command_line(f"merge {arguments} --out out")
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr
    assert not Path("out").exists()


def test_output_never_overwrites_a_parent(parent_directories):
    streamed = ia.merge(parent_directories, method="average", out="b2")
    with pytest.raises(ia.InputError, match="is an input"):
        ia.merge([streamed, "a"], method="average", out="b2", force=True)
    for load in (str, ia.HookedTransformer.from_pretrained, load_exported_model):
        models = list(map(load, parent_directories))
        with pytest.raises(ia.InputError, match="is an input"):
            ia.merge(models, method="average", out="b", force=True)
        with pytest.raises(ia.InputError, match="is an input"):
            ia.align(models, out=".", force=True)


def test_printing_a_streamed_merge_does_not_load_it(parent_directories, monkeypatch):
    loaded = []
    monkeypatch.setattr(ia.HookedTransformer, "from_lazy_checkpoint", loaded.append)
    assert run_command_line("merge a b --method slerp --out printed").returncode == 0
    merged = ia.merge(parent_directories, method="slerp", out="out")
    assert "The method is slerp." in rich.pretty.pretty_repr(merged)
    representations, _ = DisplayFormatter().format(merged)
    assert "The method is slerp." in representations["text/html"]
    assert not loaded


def test_merge_has_every_attribute_of_a_hooked_model(parent_directories):
    for name in (*vars(ia.HookedTransformer.from_pretrained("a")), "cfg", "W_E", "info"):
        assert hasattr(ia.merge(parent_directories, method="average"), name)


def test_unloaded_merge_rejects_a_directory_that_was_overwritten(parent_directories):
    first, second = (
        ia.merge(parent_directories, method="average", weights=weights, out="out", force=True)
        for weights in ("1,0", "0,1")
    )
    with pytest.raises(ia.InputError, match="no longer holds this merge"):
        first("text")
    assert compute_max_log_prob_difference(copy.copy(second), load_exported_model("b")) < 1e-5


def test_export_has_an_escaped_model_card_and_no_local_path(parent_directories, tmp_path):
    markup_directory = tmp_path / "<b>[x](y)|"
    save_checkpoint(create_model("llama", base_model_name_or_path=str(tmp_path)), "a")
    Path("a").rename(markup_directory)
    text_file = tmp_path / "text.txt"
    text_file.write_text("\n".join(f"Line {index} of the text." for index in range(99)))
    models = [markup_directory, ia.HookedTransformer.from_pretrained(tmp_path / "b")]
    ia.merge(models, method="rotate+refit", weights="2,1", calibration=text_file, out="out")
    card = ModelCard.load("out/README.md")
    assert (card.data.tags, card.data.base_model) == (["interp-audit", "merge"], None)
    assert "| weights | 2, 1 |" in card.text
    assert "rotate+refit" in card.text
    assert "<b>" not in card.text
    assert "[x]" not in card.text
    for path in Path("out").iterdir():
        assert str(tmp_path).encode() not in path.read_bytes(), path.name
    assert AutoTokenizer.from_pretrained("out").get_vocab() == get_tokenizer().get_vocab()


def test_model_card_lists_each_hub_parent_once_as_a_base_model(parent_directories):
    report = ia.merge([*parent_directories, "a"], method="average").report
    sources = ["owner/model", "b", "owner/model"]
    models = {
        name: info.model_copy(update={"source": source})
        for (name, info), source in zip(report.provenance.models.items(), sources, strict=True)
    }
    provenance = report.provenance.model_copy(update={"models": models})
    card = ModelCard(report.model_copy(update={"provenance": provenance}).render_card())
    assert card.data.base_model == ["owner/model"]
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")


def test_merge_can_be_fitted_patched_saved_and_merged_again(parent_directories):
    merged = ia.merge(parent_directories, method="rotate", **SMALL_CALIBRATION)
    assert isinstance(merged, ia.HookedTransformer)
    fitted = ia.fit(merged, "sample", gates=20, steps=3, n=40)
    assert len(ia.patch(merged, n=3, controller=fitted).pairs) == 3
    merged.save("out")
    expected = ia.eval("out", "sample").nats_per_token
    assert ia.eval(merged, "sample").nats_per_token == pytest.approx(expected)
    merged_again = ia.merge([merged, merged], method="average")
    assert compute_max_log_prob_difference(merged_again, merged) < 1e-5


def test_merge_and_alignment_share_no_memory_with_their_parents(reference_model):
    parent = wrap_model(create_model("llama"))
    aligned = ia.align(parent, parent, method="permute", **SMALL_CALIBRATION)
    merged = ia.merge([parent, parent], **SMALL_CALIBRATION)
    for model in (*aligned, merged):
        for weight in model.parameters():
            weight.zero_()
    assert compute_max_log_prob_difference(parent, reference_model) < 1e-5


@pytest.mark.parametrize("architecture", FAMILIES)
def test_save_includes_edits_to_the_hooked_weights(architecture):
    model = wrap_model(create_model(architecture))
    model.blocks[1].attn.k.weight[:5] *= -2
    model.save("out")
    assert compute_max_log_prob_difference(model, load_exported_model("out")) < 1e-5
    assert compute_max_log_prob_difference(model, create_model(architecture)) > 1e-3


def test_attached_interventions_are_neither_saved_nor_merged(model, reference_model):
    with model.attached(ia.Scale(ia.Site("resid", 0), torch.ones(32))):
        with pytest.raises(ia.InputError, match="holds only weights"):
            model.save("out")
        merged = ia.merge([model, model], method="rotate", **SMALL_CALIBRATION)
    assert compute_max_log_prob_difference(merged, reference_model) < 1e-3
    assert "left out" in merged.notes[0]


def test_memory_error_suggests_a_streamed_method_which_succeeds(parent_directories, monkeypatch):
    monkeypatch.setattr(devices, "get_free_memory", lambda device: 100_000)
    with pytest.raises(ia.InputError, match=r"average.*a tensor at a time"):
        ia.merge(parent_directories, out="out")
    ia.merge(parent_directories, method="average", out="out")
    a, b = (load_exported_model(directory).state_dict() for directory in parent_directories)
    expected = {name: (a[name] + b[name]) / 2 for name in a}
    torch.testing.assert_close(load_exported_model("out").state_dict(), expected)
