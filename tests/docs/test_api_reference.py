import inspect
import runpy

import pytest

import interp_audit as ia
from tests.helpers.paths import REPOSITORY

FUNCTION_NAMES = [name for name in ia.__all__ if name.islower()]


def test_api_page_is_up_to_date():
    script = runpy.run_path(REPOSITORY / "scripts" / "generate_api_reference.py")
    assert script["PAGE"].read_text() == script["render_page"]()


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_describes_every_parameter(name):
    function = getattr(ia, name)
    parameters = inspect.signature(function).parameters
    assert [key for key in parameters if f"\n    {key}: " not in inspect.getdoc(function)] == []
