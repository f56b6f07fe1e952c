"""The ways in which two models can be related. Reports import this, so it needs no PyTorch."""

from collections.abc import Mapping
from typing import Literal

Relation = Literal["identical", "fine-tunes", "shared initialisation", "independent"]
# Predicates that complete a sentence whose subject is the two models.
RELATION_DESCRIPTIONS: Mapping[Relation, str] = {
    "identical": "have identical weights",
    "fine-tunes": "are fine-tunes of one model, or one of the other",
    "shared initialisation": "share an initialization, so they are not independent",
    "independent": "were trained independently, or their neurons were permuted",
}
