import re
from pathlib import Path

import pytest

from interp_audit.models import resolution
from tests.helpers.model_factory import create_model, save_checkpoint
from tests.helpers.paths import MANUAL_PAGES


@pytest.mark.parametrize(
    "page", [p for p in MANUAL_PAGES if "```python" in p.read_text()], ids=lambda page: page.name
)
def test_documented_python_examples_run(page, monkeypatch):
    """With a tiny model in place of each one from the hub."""
    reference_model = create_model(
        "gpt_neox", num_hidden_layers=4, num_attention_heads=8, hidden_size=64
    )
    directory = Path(save_checkpoint(reference_model, "mock"))
    monkeypatch.setattr(resolution, "_download_snapshot", lambda *_, **__: directory)
    names = {}
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
        (script := Path(f"{page.stem}_{number}.py").resolve()).write_text(code)  # nnsight reads it
        exec(compile(code, script, "exec"), names)
    assert "ia" in names
