import shutil
from functools import partial

import pytest

import interp_audit as ia
from tests.helpers.model_factory import create_model, save_checkpoint
from tests.helpers.paths import FIXTURES

TEXTS = [f"The king walked {count} miles." for count in range(8)]
AUDIT_OPTIONS = {"methods": "average", "n": 2, "tokens": 512, "points": 3, "minimal_pairs": "none"}


@pytest.fixture(scope="session")
def second_model(tmp_path_factory):
    return save_checkpoint(create_model("llama", 1), tmp_path_factory.mktemp("models") / "second")


def load_and_save(out, force=False):
    return ia.HookedTransformer.from_pretrained("source").save(out, force)


@pytest.fixture
def jobs(model_directories, second_model):
    """Map each command to a function of `out` and `force`. Its first model is in `source/`."""
    shutil.copytree(model_directories[0], "source")
    model_pair = ["source", second_model]
    controller = FIXTURES / "controller_v1.pt"
    return {
        "patch": partial(ia.patch, "source", n=2),
        "robustness": partial(ia.robustness, "source", n=2, cache=False),
        "eval": partial(ia.eval, "source", data=TEXTS),
        "fit": partial(ia.fit, "source", train=TEXTS, gates=8, steps=1),
        "compose": partial(ia.compose, [controller]),
        "merge": partial(ia.merge, model_pair, method="average"),
        "align": partial(ia.align, model_pair, method="permute", tokens=512),
        "audit": partial(ia.audit, model_pair, **AUDIT_OPTIONS),
        "save": load_and_save,
    }
