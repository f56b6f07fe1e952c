import copy
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import interp_audit as ia
from interp_audit.data.sources import read_rows
from interp_audit.merging import calibration, merger
from interp_audit.merging.audit import evaluation_dataset, input_resolver, model_reference
from interp_audit.merging.audit.executor import AuditExecutor
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from tests.helpers.model_factory import encode_text, wrap_model
from tests.helpers.reference_forward import compute_nll
from tests.helpers.synthetic import load_exported_model, perturb_weights, train_tiny_model

ROW_COUNT = 6


def run_audit(models, **options):
    """Run a small audit, with `options` overriding its defaults."""
    defaults = {"n": ROW_COUNT, "tokens": 512, "methods": "average,permute"}
    return ia.audit(models, **defaults | options)


def compute_reference_loss(model):
    """Return the nats per token of a transformers model on the bundled text."""
    sequences = [encode_text(row.text) for row in read_rows("sample", n=ROW_COUNT)[0]]
    total_nll = sum(compute_nll(model, ids) for ids in sequences)
    return total_nll / sum(len(ids) - 1 for ids in sequences)


def compute_reference_accuracy(model):
    """Return the accuracy of a transformers model on the bundled minimal pairs."""
    margins = [
        compute_nll(model, encode_text(pair.bad)) - compute_nll(model, encode_text(pair.good))
        for pair in read_rows("sample-pairs", n=ROW_COUNT)[0]
    ]
    return (1 + np.sign(margins).mean()) / 2


def interpolate_checkpoints(directory_a, directory_b, weight_b):
    model = load_exported_model(directory_a)
    state_b = load_exported_model(directory_b).state_dict()
    model.load_state_dict(
        {name: tensor.lerp(state_b[name], weight_b) for name, tensor in model.state_dict().items()}
    )
    return model.requires_grad_(False)


def test_records_match_transformers_on_the_exported_merges(checkpoints):
    parents = checkpoints[:2]
    methods = ["average", "permute+repair", "rotate+select"]
    result = run_audit(parents, methods=methods)
    weights = np.linspace(0, 1, 5)
    curve = [compute_reference_loss(interpolate_checkpoints(*parents, w)) for w in weights]
    floor = min(curve[0], curve[-1])
    delta_floors = {}
    for method, record, summary in zip(methods, result.records, result.summary, strict=True):
        ia.merge(parents, method=method, out=method, tokens=None if method == "average" else 512)
        merged = load_exported_model(method).requires_grad_(False)
        delta_floors[method] = compute_reference_loss(merged) - floor
        assert (record.a, record.b, record.method) == ("seed0", "seed1", method)
        assert record.delta_floor == pytest.approx(delta_floors[method], abs=1e-4)
        assert summary.mean_delta_floor == pytest.approx(delta_floors[method], abs=1e-4)
        assert record.accuracy == pytest.approx(compute_reference_accuracy(merged))
        expected_rescue = 1 - delta_floors[method] / delta_floors["average"]
        assert summary.rescue == pytest.approx(expected_rescue, abs=1e-4)
    assert [point.loss for point in result.curves] == pytest.approx(curve, abs=1e-4)
    above_chord = curve - np.linspace(curve[0], curve[-1], 5)
    assert result.records[0].barrier == pytest.approx(above_chord.max(), abs=1e-4)
    assert not Path("runs").exists()


def test_each_input_is_resolved_opened_sampled_and_tokenized_once(checkpoints, monkeypatch):
    def patch_with_spy(owner, name):
        spy = mock.Mock(wraps=getattr(owner, name))
        monkeypatch.setattr(owner, name, spy)
        return spy

    resolve = patch_with_spy(input_resolver, "resolve_checkpoint")
    resolve_again = patch_with_spy(model_reference, "resolve_checkpoint")
    open_checkpoint = patch_with_spy(LazyCheckpoint, "from_checkpoint")
    sample = patch_with_spy(calibration, "sample_sequences_from_model")
    tokenize = patch_with_spy(evaluation_dataset, "tokenize_examples")
    run_task = AuditExecutor.run_task
    monkeypatch.setattr(  # on Ray, each task arrives as a copy
        AuditExecutor, "run_task", lambda executor, task: run_task(executor, copy.deepcopy(task))
    )
    run_audit(checkpoints)
    assert resolve.call_count + resolve_again.call_count == 3
    assert open_checkpoint.call_count == 3
    assert sample.call_count == 3
    assert tokenize.call_count == 2  # the text and the minimal pairs


def test_checkpoint_modified_after_planning_is_not_evaluated(checkpoints, monkeypatch):
    shutil.copytree(checkpoints[1], "modified")
    run_task = AuditExecutor.run_task

    def modify_and_run_task(executor, task):
        shutil.copy(Path(checkpoints[2], "model.safetensors"), "modified")
        return run_task(executor, task)

    monkeypatch.setattr(AuditExecutor, "run_task", modify_and_run_task)
    with pytest.raises(ia.InputError, match="files of modified changed after the audit started"):
        run_audit([checkpoints[0], "modified"])


def test_ledger_entries_are_reused_only_if_their_inputs_are_unchanged(checkpoints):
    def count_reused(models, **options):
        return run_audit(models, **options, out="run").reused

    assert count_reused(checkpoints[:2], methods="average") == 0
    assert count_reused(checkpoints[:2]) == 1
    assert count_reused(checkpoints) == 2
    shutil.copytree(checkpoints[1], "moved")
    assert count_reused([checkpoints[0], "moved"]) == 2
    assert count_reused(checkpoints[:2], steps=7, methods="M0_naive_avg,M1_perm_avg") == 2
    for change in ({"n": 5}, {"seed": 1}, {"context": 9}, {"minimal_pairs": "none"}):
        assert count_reused(checkpoints[:2], **change) == 0
    perturb_weights(train_tiny_model("gpt_neox", 1), 0).save_pretrained("moved")
    assert count_reused([checkpoints[0], "moved"]) == 0
    assert len(ia.report("run").records) == 2


def test_corrupt_checkpoint_fails_only_its_jobs_until_it_is_restored(checkpoints):
    shutil.copytree(checkpoints[2], "third")
    Path("third/model.safetensors").write_bytes(b"truncated")
    result = run_audit([*checkpoints[:2], "third"], out="run")
    assert Counter(record.status for record in result.records) == {"done": 2, "failed": 4}
    assert "Could not load" in result.notes[0] and result.summary[0].n == 1
    with pytest.raises(ia.InputError, match=r"Every merge failed.*Could not load"):
        run_audit([checkpoints[0], "third"])
    shutil.copy(Path(checkpoints[2], "model.safetensors"), "third")
    result = run_audit([*checkpoints[:2], "third"], out="run")
    assert result.reused == 2 and result.summary[0].n == 3


def test_failed_job_is_retried(checkpoints, monkeypatch):
    options = {"methods": "average+repair,average", "out": "run"}
    with monkeypatch.context() as patch:
        patch.setattr(merger, "apply_repair", lambda *_: 1 / 0)
        first = run_audit(checkpoints[:2], **options)
    assert [(record.status, record.reason) for record in first.records] == [
        ("failed", "ZeroDivisionError: division by zero"),
        ("done", None),
    ]
    second = run_audit(checkpoints[:2], **options)
    repaired, naive = second.records
    assert second.reused == 1 and repaired.status == naive.status == "done"
    expected_gain = naive.delta_floor - repaired.delta_floor
    assert second.repair[0].likelihood_gain == pytest.approx(expected_gain)


def test_merge_with_unrelated_base_is_evaluated_and_not_applicable(checkpoints):
    methods = "ties,task-arithmetic"
    result = run_audit(checkpoints[:2], methods=methods, base=checkpoints[2])
    assert len(result.records) == 2
    for record in result.records:
        assert record.status == "not applicable" and record.delta_floor > 0
        assert record.reason.startswith("seed0 is not a fine-tune of seed2")
        assert record.reason.endswith("expected near 1.")
    base = train_tiny_model("gpt_neox", 0)
    fine_tunes = [wrap_model(perturb_weights(base, seed)) for seed in (1, 2)]
    result = run_audit(fine_tunes, methods=methods, base=wrap_model(base))
    assert [record.status for record in result.records] == ["done", "done"]
    assert "fine-tunes of one model" in result.format_headlines()[0]


def test_trained_merge_is_compared_with_a_trained_parent(checkpoints):
    [record] = run_audit(checkpoints[:2], methods="average+distill", steps=4).records
    assert record.control_delta_floor < record.delta_floor


def test_pairs_of_different_shapes_are_not_applicable(checkpoints, model_directories):
    result = run_audit([*checkpoints[:2], model_directories[1]])
    assert Counter(record.status for record in result.records) == {"done": 2, "not applicable": 4}
    with pytest.raises(ia.InputError, match="num_hidden_layers 3 and 4"):
        ia.audit([checkpoints[0], model_directories[1]], out="run")
    assert not Path("run").exists()


def test_evaluation_rows_are_excluded_from_calibration(checkpoints):
    result = run_audit(checkpoints[:2], calibration="sample")
    assert "Excluded from calibration: 6 evaluation rows of sample." in result.notes
    with pytest.raises(ia.InputError, match="cannot be the calibration text"):
        ia.audit(checkpoints[:2], calibration="sample")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "average,avg"}, "Unknown step 'avg'"),
        ({"methods": " , "}, "names no method"),
        ({"methods": "ties"}, "needs `base`"),
        ({"data": ["sample"] * 3}, "`data` has 3 values for 2 models"),
        ({"data": ["eng.txt", "nld.txt"]}, "no file or directory eng.txt"),
        ({"data": "sample-pairs"}, "minimal pairs, not text"),
        ({"minimal_pairs": "sample"}, "has no minimal pairs"),
        ({"context": 999}, "at most 160 tokens"),
        ({"dtype": "bfloat16"}, "Half precision"),
        ({"groups": "groups.toml"}, "not both"),
        ({"out": "."}, "not empty"),
    ],
)
def test_invalid_arguments_are_rejected(checkpoints, options, message):
    Path("notes.txt").write_text("a user's file")
    with pytest.raises(ia.InputError, match=message):
        ia.audit(checkpoints[:2], **options)


@pytest.mark.usefixtures("gpu")
def test_gpu_losses_match_cpu_losses(checkpoints):
    def compute_losses(device):
        data = ["Rain fell on the pier."]
        result = run_audit(checkpoints, calibration="sample", data=data, device=device)
        return [record.loss for record in result.records]

    assert compute_losses("cuda") == pytest.approx(compute_losses("cpu"), rel=0.01)
