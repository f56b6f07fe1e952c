"""Aliases (short names) of models on the Hugging Face Hub."""

import difflib
import re
from collections.abc import Sequence
from itertools import chain

from interp_audit.errors import InputError

_PYTHIA_SIZES = ["70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b"]
_POLYPYTHIA_SIZES = ["14m", "31m", "70m", "160m", "410m"]
_GOLDFISH_SCRIPTS = {"eng": "latn", "nld": "latn", "spa": "latn", "ell": "grek", "pol": "latn"}
_B_GPT_LANGUAGE_CODES = {"nld": "nl", "spa": "es", "ell": "el", "pol": "pl"}
_IDS_WITH_INSTRUCT_VARIANT = [
    *(f"HuggingFaceTB/SmolLM2-{size}" for size in ["135M", "360M", "1.7B"]),
    *(f"meta-llama/Llama-{size}" for size in ["3.2-1B", "3.2-3B", "3.1-8B"]),
    *(f"Qwen/Qwen2.5-{size}" for size in ["0.5B", "1.5B", "3B", "7B"]),
]

# The alias of each is its repository name in lowercase, without the owner.
_HUB_IDS = [
    "distilbert/distilgpt2",
    *(f"openai-community/gpt2{size}" for size in ["", "-medium", "-large", "-xl"]),
    *(f"EleutherAI/pythia-{size}" for size in ["14m", "31m", *_PYTHIA_SIZES]),
    *(f"EleutherAI/pythia-{size}-deduped" for size in _PYTHIA_SIZES),
    *(f"EleutherAI/pythia-{size}-seed{i}" for size in _POLYPYTHIA_SIZES for i in range(1, 10)),
    *(f"EleutherAI/pythia-160m-{kind}-seed{i}" for kind in ["data", "weight"] for i in [1, 2, 3]),
    *(hub_id + suffix for hub_id in _IDS_WITH_INSTRUCT_VARIANT for suffix in ["", "-Instruct"]),
    *(
        f"Qwen/Qwen3-{size}{suffix}"
        for size in ["0.6B", "1.7B", "4B", "8B"]
        for suffix in ["", "-Base"]
    ),
    *(f"google/gemma-2-{size}{suffix}" for size in ["2b", "9b"] for suffix in ["", "-it"]),
    "mistralai/Mistral-7B-v0.1",
]

MODEL_ALIASES = {
    **{hub_id.partition("/")[2].lower(): hub_id for hub_id in _HUB_IDS},
    "mistral-7b": "mistralai/Mistral-7B-v0.1",
    "mistral-7b-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    **{
        f"goldfish-{language}": f"goldfish-models/{language}_{script}_1000mb"
        for language, script in _GOLDFISH_SCRIPTS.items()
    },
    **{
        f"b-gpt-eng-{language}": f"catherinearnett/B-GPT_en_{code}_simultaneous"
        for language, code in _B_GPT_LANGUAGE_CODES.items()
    },
}

GATED_PREFIXES = ("meta-llama/", "google/gemma")
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
UNGATED_MODEL = "smollm2-135m"  # suggested when a download fails
# Reported to contain the final model's weights: github.com/EleutherAI/pythia/issues/205 and 206.
_MISLABELED_STEPS: dict[str, list[Sequence[int]]] = {
    "eleutherai/pythia-2.8b": [range(65001), range(70000, 140001, 10000), [103000]],
    "eleutherai/pythia-12b": [[50000, 58000]],
}


def validate_revision(hub_id: str, revision: str) -> None:
    """Reject a Pythia `stepN` branch that is reported to contain the weights of another step."""
    steps = chain.from_iterable(_MISLABELED_STEPS.get(hub_id.lower(), []))
    if revision and revision in (f"step{step}" for step in steps):
        raise InputError(
            f"The branch {revision} of {hub_id} is reported to contain weights of the final model "
            "(issues 205 and 206 of EleutherAI/pythia). Choose another branch or, if you have "
            "checked its files, pass its commit hash as the revision."
        )


def format_alias_suggestion(name: str) -> str:
    """Return " Did you mean ...?" with up to three aliases similar to `name`, or "" if none is."""
    matches = difflib.get_close_matches(name.rpartition("/")[2].lower(), MODEL_ALIASES, n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""
