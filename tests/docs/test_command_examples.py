"""Every command in the manual is run, with mocks of the hub's models and data sets."""

import re
import shlex
import zlib
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.data.hub import HubDataset
from interp_audit.data.readers.records import number_records
from interp_audit.data.sources import read_sentences
from interp_audit.models import resolution
from tests.helpers.cli_runner import run_command_in_process
from tests.helpers.model_factory import CHAT_TEMPLATE, create_model, save_checkpoint
from tests.helpers.paths import MANUAL_PAGES
from tests.helpers.synthetic import perturb_weights

GUIDES = [page for page in MANUAL_PAGES if page.name != "findings.md"]
SENTENCES = read_sentences("sample")
MBPP_IDS = {"test": 11, "validation": 511, "train": 601}


def extract_commands(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    lines = (shlex.split(line, comments=True) for line in blocks.splitlines())
    # Ray has tests of its own, and these groups are complete studies.
    return [line for line in lines if line[:1] == ["interp-audit"] and "--groups" not in line]


def create_hub_records(hub):
    first = {"train": 40, "dev": 40, "validation": 80}.get(hub.split, 0) + 10 * ("mbpp" in hub.id)
    records = []
    for number, text in enumerate(SENTENCES[first : first + 24]):
        if "blimp" in hub.id:
            records.append({"sentence_good": text, "sentence_bad": text[::-1]})
        elif "gsm8k" in hub.id:
            records.append({"question": text, "answer": f"#### {number}"})
        elif "mbpp" in hub.id:
            task = MBPP_IDS[hub.split] + number
            records.append({"text": text, "code": "pass", "test_list": ["f()"], "task_id": task})
        else:
            records.append({"text": text})
    return number_records(records, hub.id), hub.split if hub.has_splits else None


@pytest.fixture
def mock_hub(monkeypatch):
    """The models are fine-tunes of M, so that no method has much to do."""
    base = create_model("gpt_neox", num_hidden_layers=2)

    def download_model(name, *_, **__):
        if not (directory := Path(name.replace("/", "--"))).exists():
            save_checkpoint(
                base if name == "M" else perturb_weights(base, zlib.crc32(name.encode())), directory
            )
            (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        return directory

    monkeypatch.setattr(resolution, "_download_snapshot", download_model)
    monkeypatch.setattr(HubDataset, "read_records", create_hub_records)
    monkeypatch.setattr("IPython.start_ipython", lambda **_: None)
    monkeypatch.setattr("interp_audit.controllers.evaluation.answers.MAX_ANSWER_TOKENS", 4)
    monkeypatch.setattr("interp_audit.merging.calibration.VALIDATION_TOKEN_COUNT", 256)
    for name in "ABCM":
        download_model(name)
    fitted = ia.fit("smollm2-135m", SENTENCES[100:], steps=1)
    for name in ("B.pt", "math.pt"):
        fitted.save(name)
    Path("pairs.csv").write_text("original,modified\nThe cat sat,Thecat sat\n")
    Path("mine.csv").write_text("q,a\nThe cat, sat\n")


def get_shortening_flags(arguments):
    """Return flags that reduce the work of a documented command."""
    command, flags = arguments[0], []
    if command == "fit":
        flags += ["--steps", "2"]
    if command == "audit":
        flags += ["--n", "8"]
    is_streamed = any(operator in arguments for operator in ("average", "ties", "slerp"))
    if command in ("merge", "align", "audit") and not is_streamed:
        flags += ["--tokens", "256"]
    if any("distill" in argument for argument in arguments):
        flags += ["--steps", "1"]
    if "--out" in arguments or command == "compose":
        flags.append("--force")
    return flags


@pytest.mark.parametrize("page", list(filter(extract_commands, GUIDES)), ids=lambda page: page.name)
@pytest.mark.usefixtures("mock_hub")
def test_documented_commands_succeed(page):
    for _, *arguments in extract_commands(page):
        process = run_command_in_process(*arguments, *get_shortening_flags(arguments))
        assert process.returncode == 0, f"{shlex.join(arguments)}: {process.stderr}"
        assert process.stdout
