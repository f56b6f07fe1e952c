import pytest

import interp_audit as ia
from interp_audit.outputs.names import LEDGER_FILE
from tests.helpers.audit_runs import AUDIT_OPTIONS
from tests.helpers.model_factory import save_checkpoint
from tests.helpers.synthetic import train_tiny_model


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The directories of three briefly trained models that differ only in their seed."""
    root = tmp_path_factory.mktemp("seeds")
    return [
        save_checkpoint(train_tiny_model("gpt_neox", seed), root / f"seed{seed}")
        for seed in range(3)
    ]


@pytest.fixture(scope="session")
def reference_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("reference")


@pytest.fixture(scope="session")
def reference_result(checkpoints, reference_directory):
    """The result of an uninterrupted audit of `checkpoints`."""
    return ia.audit(checkpoints, **AUDIT_OPTIONS, out=reference_directory)


@pytest.fixture(scope="session")
def reference_ledger(reference_result, reference_directory):
    """The content of the ledger of `reference_result`."""
    return (reference_directory / LEDGER_FILE).read_bytes()
