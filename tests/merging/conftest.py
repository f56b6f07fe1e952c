import pytest

from tests.helpers.model_factory import create_model, save_checkpoint


@pytest.fixture
def parent_directories():
    """The checkpoints `a` and `b` in the working directory, with independent random weights."""
    return [save_checkpoint(create_model("llama", seed), name) for seed, name in enumerate("ab")]
