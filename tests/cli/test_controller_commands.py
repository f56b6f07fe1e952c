import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.controllers.training import trainer
from interp_audit.data.sources import read_sentences
from tests.helpers.cli_runner import run_command, run_command_in_process
from tests.helpers.controller_factory import (
    create_random_gates,
    read_dense_gates,
    write_controller_file,
)
from tests.helpers.paths import REPOSITORY


def run_and_check(command_line, expected_status=0):
    """Run `command_line` in this process, and return its parsed JSON or else all of its output."""
    process = run_command_in_process(*command_line.split())
    assert process.returncode == expected_status, process.stderr
    return (
        json.loads(process.stdout) if "--json" in command_line else process.stdout + process.stderr
    )


def test_fit_compose_inspect_eval_and_generate_work_together(model_directories):
    model_flag = f"--model {model_directories[0]}"
    fitted = run_and_check(
        f"fit {model_flag} --train sample --out A.pt --gates 30 --steps 3 --json"
    )
    assert fitted["gates"] == 30 and fitted["nll"] < fitted["base_nll"]
    assert "Controller: B.pt" in run_and_check(
        f"fit {model_flag} --train sample --out B.pt --steps 2 --layers 1"
    )
    composed = run_and_check("compose A.pt B.pt --weights -1,0.5 --json")
    assert composed == json.loads(Path("composition_report.json").read_text())
    keys = {"overlap_gates", "union_gates", "gate_cosine", "gate_l2_a", "gate_l2_b"}
    assert keys <= set(composed["pairs"][0]) and {"clipped_fraction", "warnings"} <= set(composed)
    assert run_and_check("inspect A.pt B.pt --weights -1,0.5 --json")["pairs"] == composed["pairs"]
    assert "Gates by layer" in run_and_check("inspect A.pt")
    assert "exists" in run_and_check("compose A.pt B.pt", expected_status=2)
    scored = run_and_check(
        f"eval {model_flag} --data sample --n 9 --controller composed_controller.pt --json"
    )
    assert {"nats_per_token", "nats_per_byte", "token_accuracy", "tokens", "unk_rate"} <= set(
        scored
    )
    assert (
        scored["nats_per_token"]
        > run_and_check(f"eval {model_flag} --data sample --n 9 --json")["nats_per_token"]
    )
    text = run_and_check(
        f"generate {model_flag} --prompt Hello --max-new-tokens 4 --controller A.pt --json"
    )["text"]
    assert (
        text == ia.generate(model_directories[0], "Hello", max_new_tokens=4, controller="A.pt").text
    )
    assert not Path("runs").exists()


def test_eval_reads_minimal_pairs_with_mapped_columns(model_directories):
    Path("p.csv").write_text("My pairs\nYes;No\nA b;A b c d\nx;x\n")
    command = f"eval --model {model_directories[0]} --data p.csv"
    assert "'Yes', 'No'" in run_and_check(command, expected_status=2)
    result = run_and_check(f"{command} --column good=yes --column bad=no --out run --json")
    assert [result[key] for key in ("accuracy", "ties", "n", "unk_rate")] == [0.75, 1, 2, 0]
    assert {"result.json", "rows.csv", "report.html"} <= {
        path.name for path in Path("run").iterdir()
    }


def test_interrupted_fit_writes_the_controller_and_exits_with_130(model_directories, monkeypatch):
    def yield_one_batch_then_interrupt(self):
        yield self.train[:20]
        raise KeyboardInterrupt

    monkeypatch.setattr(
        trainer.ControllerTrainer, "_iterate_batches", yield_one_batch_then_interrupt
    )
    assert "interrupted" in run_and_check(
        f"fit --model {model_directories[0]} --train sample --out A.pt", expected_status=130
    )
    assert read_dense_gates("A.pt").any()


def test_compose_imports_no_model_library():
    write_controller_file("A.pt", create_random_gates(0), 0.5)
    command = [sys.executable, "-X", "importtime", "-m", "interp_audit", "compose", "A.pt", "A.pt"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "torch" in imported and not {"transformers", "scipy", "plotly"} & set(imported)


def test_repl_keeps_the_controller_attached_until_detach(model_directories):
    write_controller_file("A.pt", {(1, 0): 0.01})
    stdin = "n = len(model.attachments())\ndetach()\nprint('then', n, len(model.attachments()))\n"
    process = run_command(
        "repl", "--model", model_directories[0], "--controller", "A.pt", stdin=stdin
    )
    assert process.returncode == 0, process.stderr
    assert "then 1 0" in process.stdout


def test_disjoint_composition_script_matches_eval(model_directories):
    texts = read_sentences("sample")
    gsm8k_lines = [json.dumps({"question": text, "answer": "So.\n#### 1"}) for text in texts]
    Path("sums").mkdir()
    Path("sums/train.jsonl").write_text("\n".join(gsm8k_lines[:40]))
    Path("sums/test.jsonl").write_text("\n".join(gsm8k_lines[40:50]))
    mbpp_rows = [
        {"text": f"Task {i}", "code": "return 1", "test_list": ["assert f()"], "task_id": i}
        for i in range(500, 620)
    ]
    Path("code.json").write_text(json.dumps(mbpp_rows))
    environment = {
        "MODEL": model_directories[0],
        "GSM8K": "sums",
        "MBPP": "code.json",
        "GATES": "30",
        "STEPS": "2",
        "ANSWERS": "2",
    }
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = REPOSITORY / "scripts/run_disjoint_composition.sh"
    subprocess.run(script, env=os.environ | environment, check=True)
    output_directory = Path("runs/disjoint_composition")
    for task, data in (("gsm8k", "sums"), ("mbpp", "code.json")):
        for name in ("base", "gsm8k", "mbpp", "composed"):
            controller = None if name == "base" else output_directory / f"{name}_controller.pt"
            stored = json.loads((output_directory / f"eval_{task}_{name}.json").read_text())
            assert stored["nats_per_token"] == pytest.approx(
                ia.eval(model_directories[0], data, controller=controller).nats_per_token
            )
    assert subprocess.run(script, env=os.environ | environment, check=False).returncode == 2
