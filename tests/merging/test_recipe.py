"""Parsing and formatting of method strings."""

import pytest

from interp_audit.merging.recipe import Recipe


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (" Rotate + SELECT ", "rotate+select"),
        ("m4_perm_repair", "permute+repair"),
        ("+repair", "average+repair"),
        ("task_arithmetic", "task-arithmetic"),
        ("M1_orth_avg+distill", "procrustes+distill"),
        ("M1d+slerp", "vocab+permute+forced+slerp"),
        (
            "union+permute+forced+average+refit+polish+distill",
            "union+permute+forced+refit+polish+distill",
        ),
    ],
)
def test_method_strings_are_normalized(method, expected):
    assert str(Recipe.parse(method)) == expected
