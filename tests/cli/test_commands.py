import ast
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.cli.flag_names import format_as_flags
from interp_audit.cli.main import COMMANDS_BY_PANEL
from tests.helpers.cli_runner import run_command, run_command_in_process

COMMANDS = {name: run for panel in COMMANDS_BY_PANEL.values() for name, run in panel.items()}
OPTION_NAMES = {name for run in COMMANDS.values() for name in inspect.signature(run).parameters}


def test_patch_prints_one_json_object_and_writes_a_run(model_directories):
    process = run_command(
        "patch", "--model", model_directories[0], "--n", "5", "--site", "HEAD", "--json"
    )
    printed = json.loads(process.stdout)
    assert {"original", "modified", "k", "delta_k"} <= set(printed["pairs"][0])
    keys = {"layer", "delta_k", "recovery", "control_delta_k", "control_recovery"}
    assert keys <= set(printed["layers"][0])
    expected = [pair.k for pair in ia.patch(model_directories[0], n=5, site="head").pairs]
    assert [pair["k"] for pair in printed["pairs"]] == pytest.approx(expected, abs=1e-5)
    [run] = Path("runs").iterdir()
    assert json.loads((run / "result.json").read_text()) == printed
    assert process.stderr == f"Report: {run / 'report.html'}\n"


def test_robustness_prints_tables_and_reuses_scores(model_directories):
    models = ["--model", model_directories[0], "--model", model_directories[1], "--n", "6"]
    assert "Agreement on K" in run_command_in_process("robustness", *models).stdout
    printed = json.loads(run_command_in_process("robustness", *models, "--json").stdout)
    assert [(m["model"], len(m["k"]), m["reused"]) for m in printed["models"]] == [
        (directory, 6, True) for directory in model_directories[:2]
    ]
    assert {"a", "b", "r", "n"} <= set(printed["agreement"][0])


def test_the_repl_runs_every_line_of_its_banner(model_directories):
    lines = [
        'model.hook_points("blocks.0.*")',
        'logits, cache = model.run_with_cache("The cat sat")',
        'model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x * 0)',
        "model.attachments()",
        "model.reset_hooks()",
        'model.logit_lens("The cat sat on the")',
        'with model.trace("The cat sat"):\n    h = model.blocks[0].output.save()\n',
        'print("equal:", torch.equal(h, cache["resid_post", 0]))',
        "patch(model, n=2)",
    ]
    process = run_command("repl", "--model", model_directories[0], stdin="\n".join(lines) + "\n")
    for expected in ("[batch, pos, 4, 8]", "<lambda>", "Logit lens", "equal: True", "By layer"):
        assert expected in process.stdout
    assert process.returncode == 0 and "Traceback" not in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("patch --site block", "Choose from: resid, attn, mlp, head"),
        ("patch --n 0", "--n must be an integer of at least 1"),
        ("patch --controls -1", "--controls must be an integer of at least 0"),
        ("patch --operator all", "one --operator"),
        ("patch --pairs missing.csv", "missing.csv"),
        ("patch --pairs p.csv --data sample", "--pairs.*--data"),
        ("patch --dtype int8", "Unknown dtype"),
        ("patch --device cuda:99", "cuda:99"),
        ("patch --model=gpt2", "patch takes one --model at a time"),
        ("patch --operator tab --operator split", "one --operator at a time"),
        ("robustness --model llama-3.2-3b", "hf auth login"),
        ("robustness --reference gpt2", "'gpt2'.*one of the models"),
        ("robustness --model nonsense", "'nonsense' is not"),
    ],
)
def test_bad_input_exits_with_status_2(model_directories, arguments, message):
    name, *flags = arguments.split()
    process = run_command_in_process(name, "--model", model_directories[0], *flags)
    assert process.returncode == 2 and process.stdout == ""
    assert re.search(message, process.stderr) and process.stderr.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_options_equal_the_python_keywords_and_defaults(name):
    options, keywords = (
        {
            key: parameter.default
            for key, parameter in inspect.signature(function).parameters.items()
        }
        for function in (COMMANDS[name], getattr(ia, name))
    )
    assert set(options) - {"json"} == set(keywords)
    assert {key for key in keywords if options[key] != keywords[key]} <= {"dtype", "out", "b"}


@pytest.mark.parametrize("name", COMMANDS)
def test_command_forwards_every_option(name, monkeypatch):
    function, options = getattr(ia, name), inspect.signature(COMMANDS[name]).parameters
    arguments = {key: [key] for key in options}

    def check_arguments(*args, **kwargs):
        actual = inspect.signature(function).bind(*args, **kwargs).arguments
        assert actual == {key: value for key, value in arguments.items() if key != "json"}
        raise InterruptedError

    if name == "report":
        arguments["folders"] = ["first", "second"]
    monkeypatch.setattr(ia, name, check_arguments)
    with pytest.raises(InterruptedError):
        COMMANDS[name](**arguments)


@pytest.mark.parametrize("arguments", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_shows_no_python_types(arguments):
    process = run_command_in_process(*arguments, "--help")
    assert "--help" in process.stdout
    assert not re.search(r"<bool>|--\S+ +<\w+>", process.stdout)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "interp_audit", "patch", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "[edit|last|each]" in process.stdout
    assert not {"torch", "numpy", "pandas"} & set(process.stderr.split())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lower `max_log_gate`.", "Lower --max-log-gate."),
        ('Use `dtype="float32"` or `force=True`.', "Use --dtype float32 or --force."),
        ("Pass `cache=False`.", "Pass --no-cache."),
        ("Run `hf auth login`, and check `models`.", "Run `hf auth login`, and check `models`."),
    ],
)
def test_parameters_in_messages_become_flags(message, expected):
    assert format_as_flags(message, {"max_log_gate", "dtype", "force", "cache"}) == expected


def test_python_error_messages_name_no_flag():
    """Only the command may mention its flags: elsewhere, a string names the Python parameter."""
    flags = {f"--{key}".replace("_", "-") for key in OPTION_NAMES}
    package = Path(ia.__file__).parent
    offenders = [
        f"{path.relative_to(package)}:{node.lineno}"
        for path in package.rglob("*.py")
        if path.parent.name != "cli"
        for statement in ast.walk(ast.parse(path.read_text()))
        if isinstance(statement, ast.Raise)
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and flags & set(re.findall(r"--[\w-]+", str(node.value)))
    ]
    assert offenders == []


def test_keyboard_interrupt_exits_with_status_130(model_directories, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("interp_audit.hooks.engine.core.run_prefix_tree", raise_interrupt)
    process = run_command_in_process("patch", "--model", model_directories[0])
    assert process.returncode == 130 and process.stderr.startswith("Interrupted.")
    assert not Path("runs").exists()


def test_audit_without_out_resumes_the_same_directory(model_directories):
    def count_reused(row_count):
        models = [model_directories[0]] * 2
        flags = ["--methods", "average", "--tokens", 256, "--json", "--n", row_count]
        return json.loads(run_command_in_process("audit", *models, *flags).stdout)["reused"]

    assert [count_reused(2), count_reused(2), count_reused(3)] == [0, 1, 0]
    assert len(list(Path("runs").iterdir())) == 2


def test_audit_directory_name_equals_that_of_release_0_4(monkeypatch):
    def raise_directory(*, out, **_):
        raise ia.InputError(out.name)

    monkeypatch.setattr(ia, "audit", raise_directory)
    process = run_command_in_process("audit", "a", "b", "--data", "x", "--n", 3)
    assert process.stderr == "Error: audit-b2715c77\n"
