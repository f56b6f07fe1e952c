"""Validate that models can be merged, before any computation. Every mismatch is reported."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from interp_audit.errors import InputError
from interp_audit.formatting import format_count
from interp_audit.merging.config_differences import find_config_differences
from interp_audit.merging.weight_similarity import LAYER_TENSOR_PATTERN
from interp_audit.models.lazy_checkpoint import LazyCheckpoint

_PLACEHOLDER_TOKEN = re.compile(r"reserved|unused|extra_id|placeholder")
# Config keys in which a fine-tune may differ from its base.
_TUNABLE_KEY = re.compile(r"rope|window|layer_types|norm_eps|max_position_embeddings")


class IncompatibleModelsError(InputError):
    """The models differ in architecture, shape, task head or tokenizer."""


class _TokenDifferences(NamedTuple):
    conflicting: list[str]  # tokens whose ids differ
    added: list[str]  # added tokens that only one tokenizer has, and that conflict with none


def validate_compatibility(
    models: Sequence[LazyCheckpoint],
    runs_models: bool,
    allow_different_tokenizers: bool = False,
    base: LazyCheckpoint | None = None,
) -> list[str]:
    """Raise unless `models` can be merged, and return notes on the differences that are tolerated.

    The merge takes the config of `models[0]`. `runs_models` is whether its method uses activations.
    """
    all_models = [*models, base] if base else models
    first = models[0]
    notes = _validate_extra_tensors(models)
    errors = []
    for other in all_models[1:]:
        mismatches, pair_notes = _compare_models(
            first,
            other,
            is_base=other is base,
            runs_models=runs_models,
            allow_different_tokenizers=allow_different_tokenizers,
        )
        notes += pair_notes
        if mismatches:
            errors.append(f"{first.name} and {other.name} have {'; '.join(mismatches)}")
    if errors:
        hint = "Only models of the same shape can be merged."
        if not allow_different_tokenizers and has_different_tokenizers(all_models):
            hint += (
                " For different tokenizers, use the method auto, union or vocab, without `base`."
            )
        raise IncompatibleModelsError(f"{'. '.join(errors)}. {hint}")
    tied_names = [model.name for model in all_models if model.has_tied_embeddings]
    if 0 < len(tied_names) < len(all_models) and not first.task_class_name:
        notes.append(
            f"Embeddings are tied only in {', '.join(tied_names)}, so the merge's are untied."
        )
    return notes


def has_different_tokenizers(models: Sequence[LazyCheckpoint]) -> bool:
    """Return whether any token id means different tokens in `models[0]` and another model."""
    return any(
        _find_token_differences(models[0].tokenizer, other.tokenizer).conflicting
        for other in models[1:]
    )


def _compare_models(
    first: LazyCheckpoint,
    other: LazyCheckpoint,
    *,
    is_base: bool,
    runs_models: bool,
    allow_different_tokenizers: bool,
) -> tuple[list[str], list[str]]:
    """Return the mismatches that prevent a merge, and notes on the tolerated differences."""
    names = f"{first.name} and {other.name}"
    conflicting_tokens, added_tokens = _find_token_differences(first.tokenizer, other.tokenizer)
    remaps_vocabulary = allow_different_tokenizers and bool(conflicting_tokens)
    notes = []
    if other.config.model_type != first.config.model_type:
        mismatches = [f"architectures {first.config.model_type} and {other.config.model_type}"]
    else:
        find_mismatches = _find_base_mismatches if is_base else _find_head_mismatches
        mismatches = list(find_mismatches(first, other))
        for key, first_value, other_value in find_config_differences(first.config, other.config):
            difference = f"{key} {first_value} and {other_value}"
            # Symmetries and corrections need the same channels to be rotated in all parents.
            if _TUNABLE_KEY.search(key) and not (runs_models and "partial_rotary" in key):
                notes.append(f"{names} have {difference}. The merge uses the first value.")
            elif not (remaps_vocabulary and key == "vocab_size"):
                mismatches.append(difference)
    if conflicting_tokens and (mismatches or not allow_different_tokenizers):
        count = format_count(len(conflicting_tokens), "token")
        mismatches.append(f"different tokenizers ({count}, such as {conflicting_tokens[0]!r})")
    elif added_tokens and not conflicting_tokens:
        notes.append(
            f"{names} differ in {format_count(len(added_tokens), 'added token')}, such as "
            f"{added_tokens[0]!r}. The merge uses the tokenizer of {first.name}."
        )
    chat_template = _get_chat_template(other)
    if chat_template and chat_template != _get_chat_template(first):
        notes.append(
            f"The chat template of {other.name} is not kept. To keep it, list that model first."
        )
    return mismatches, notes


def _get_chat_template(model: LazyCheckpoint) -> object:
    return getattr(model.tokenizer, "chat_template", None)


def _validate_extra_tensors(parents: Sequence[LazyCheckpoint]) -> list[str]:
    """Reject extra tensors of unequal shapes, and return a note on those that a parent lacks."""
    partial_names = []
    for name in dict.fromkeys(name for parent in parents for name in parent.extra_tensor_loaders):
        shapes = {
            parent.name: list(parent.load_tensor(name).shape)
            for parent in parents
            if name in parent.extra_tensor_loaders
        }
        if len(set(map(tuple, shapes.values()))) > 1:
            listing = " and ".join(f"{shape} in {parent}" for parent, shape in shapes.items())
            raise IncompatibleModelsError(
                f"{name} has shape {listing}. Only equal shapes can be merged."
            )
        if len(shapes) < len(parents):
            partial_names.append(name)
    if not partial_names:
        return []
    return [f"Merged from only the parents that have them: {', '.join(partial_names)}."]


def _find_head_mismatches(a: LazyCheckpoint, b: LazyCheckpoint) -> Iterator[str]:
    """Describe the differences in the task heads, labels and tensors of two parents."""
    if a.task_class_name != b.task_class_name:
        class_names = (model.task_class_name or "a language model" for model in (a, b))
        yield f"different heads ({' and '.join(class_names)})"
        return
    if a.task_class_name and a.config.id2label != b.config.id2label:
        labels_a, labels_b = (
            [label for _, label in sorted(model.config.id2label.items())] for model in (a, b)
        )
        yield f"labels {labels_a} and {labels_b}"
    if not a.architecture:  # in a supported architecture, the config determines the tensors
        yield from _find_shape_mismatches(a, b, a.tensor_loaders.keys() | b.tensor_loaders.keys())


def _find_base_mismatches(parent: LazyCheckpoint, base: LazyCheckpoint) -> Iterator[str]:
    """Describe how `base` differs from `parent`, whose task head it need not have."""
    if parent.task_class_name:
        layer_tensor_names = set(filter(LAYER_TENSOR_PATTERN.search, parent.tensor_loaders))
        yield from _find_shape_mismatches(parent, base, layer_tensor_names)
    else:
        yield from _find_head_mismatches(parent, base)


def _find_shape_mismatches(a: LazyCheckpoint, b: LazyCheckpoint, names: set[str]) -> Iterator[str]:
    """Describe the tensors in `names` that a model lacks, and the first whose shapes differ."""
    shared_names = names & a.tensor_loaders.keys() & b.tensor_loaders.keys()
    if missing_names := sorted(names - shared_names):
        count = format_count(len(missing_names), "tensor")
        yield f"{count} in only one, such as {missing_names[0]}"
    for name in sorted(shared_names):
        shape_a, shape_b = (list(model.load_tensor(name).shape) for model in (a, b))
        if shape_a != shape_b:
            yield f"different shapes, such as {shape_a} and {shape_b} for {name}"
            return


def _find_token_differences(a: Any, b: Any) -> _TokenDifferences:
    """Compare the vocabularies of the tokenizers `a` and `b`, either of which may be None."""
    if a is None or b is None:
        return _TokenDifferences([], [])
    ids_a, ids_b = a.get_vocab(), b.get_vocab()
    tokens_a, tokens_b = ({index: token for token, index in ids.items()} for ids in (ids_a, ids_b))
    added = {*a.get_added_vocab(), *b.get_added_vocab()} & (ids_a.keys() ^ ids_b.keys())
    added_ids = {ids[token] for ids in (ids_a, ids_b) for token in added & ids.keys()}
    for token_id in added_ids & tokens_a.keys() & tokens_b.keys():
        # Two tokens can share an embedding row only if one is a placeholder.
        tokens = {tokens_a[token_id], tokens_b[token_id]}
        if not any(map(_PLACEHOLDER_TOKEN.search, tokens)):
            added -= tokens
    differing = {token for token, _ in ids_a.items() ^ ids_b.items()}
    return _TokenDifferences(conflicting=sorted(differing - added), added=sorted(added))
