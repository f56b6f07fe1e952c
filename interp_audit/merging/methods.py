"""Validate that a method applies to its parents, and select the class that runs it."""

from collections.abc import Sequence

from interp_audit.errors import InputError
from interp_audit.merging.alignment.symmetries import validate_known_symmetries
from interp_audit.merging.merger import Merger
from interp_audit.merging.recipe import STREAMED_METHODS, Recipe
from interp_audit.merging.vocabulary.cross_tokenizer import CrossTokenizerMerger
from interp_audit.merging.vocabulary.union import validate_union
from interp_audit.models.lazy_checkpoint import LazyCheckpoint


def select_merger_class(recipe: Recipe, tokenizers_differ: bool) -> type[Merger]:
    return CrossTokenizerMerger if tokenizers_differ or recipe.vocabulary else Merger


def validate_extra_tensor_support(
    recipe: Recipe, parents: Sequence[LazyCheckpoint], tokenizers_differ: bool = False
) -> None:
    """Reject the steps that change the hidden states or token ids that an extra head depends on."""
    if not (recipe.needs_symmetries or recipe.vocabulary or recipe.distill or tokenizers_differ):
        return
    for parent in parents:
        if parent.extra_tensor_loaders:
            raise InputError(
                f"{parent.name} has tensors outside its language model, such as "
                f"{min(parent.extra_tensor_loaders)}, which {recipe} cannot transform. Such "
                f"parents need the same tokenizer, and `method` set to auto, {STREAMED_METHODS}."
            )


def validate_method(
    recipe: Recipe, parents: Sequence[LazyCheckpoint], tokenizers_differ: bool
) -> None:
    """Raise unless `recipe` supports the architecture and the tokenizers of `parents`.

    Across tokenizers, `average` and `permute` may lack a vocabulary step. They then average the
    embedding rows by index, as the merging study's baselines do.
    """
    if recipe.needs_symmetries:
        validate_known_symmetries(parents[0])
    if recipe.vocabulary == "union":
        validate_union(parents)
    if not tokenizers_differ or recipe.vocabulary or recipe.operator == "auto":
        return
    names = " and ".join(parent.name for parent in parents)
    if recipe.needs_base:
        raise InputError(f"{names} have different tokenizers, so {recipe} has no common base.")
    if recipe not in (Recipe(), Recipe(aligner="permute")):
        raise InputError(
            f"{names} have different tokenizers, so {recipe} does not apply. Begin the "
            "method with union or vocab."
        )
    if len({parent.config.vocab_size for parent in parents}) > 1:
        raise InputError(
            f"{names} have unequal numbers of embedding rows. Begin the method with union or vocab."
        )
