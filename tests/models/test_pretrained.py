"""A published checkpoint from the Hugging Face Hub, compared with plain transformers."""

import os

import pytest
import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import interp_audit as ia

HUB_ID = "EleutherAI/pythia-14m"
TEXT = "In 1969,  two astronauts walked on the Moon.\nThe café's 猫 was"


@pytest.fixture
def online_hub(monkeypatch):
    """Disable the suite's offline mode. Skip if the hub is unreachable, except in CI."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        get_hf_file_metadata(hf_hub_url(HUB_ID, "config.json"))
    except Exception as error:  # the hub client and its HTTP library have separate exception types
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the hub is unreachable: {error}")


@pytest.mark.usefixtures("online_hub")
def test_pythia_14m_has_the_tokens_and_logits_of_transformers():
    model = ia.HookedTransformer.from_pretrained(HUB_ID)
    tokenizer = AutoTokenizer.from_pretrained(HUB_ID)
    reference_model = AutoModelForCausalLM.from_pretrained(
        HUB_ID, dtype=torch.float32, attn_implementation="eager"
    )
    expected_ids = [tokenizer.bos_token_id, *tokenizer.encode(TEXT, add_special_tokens=False)]
    assert model.to_tokens(TEXT).tolist() == [expected_ids]
    with torch.no_grad():
        expected_logits = reference_model(torch.tensor([expected_ids])).logits
    assert_close(model(TEXT), expected_logits, atol=1e-3, rtol=0)
