import datasets
import pytest


@pytest.fixture
def temporary_datasets_cache(tmp_path, monkeypatch):
    """Give `datasets` an empty cache, so that only the test's local repositories can be loaded."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
