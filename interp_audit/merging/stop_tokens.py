"""Give a merge the stop tokens of all its parents."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from interp_audit.merging.compatibility import has_different_tokenizers
from interp_audit.models.lazy_checkpoint import LazyCheckpoint


def add_stop_tokens(
    merged: LazyCheckpoint, parents: Sequence[LazyCheckpoint]
) -> tuple[LazyCheckpoint, list[str]]:
    """Extend the generation config of `merged`, which has the settings of `parents[0]`.

    Also returns a note for each stop token that the vocabulary of `merged` has no row for.
    """
    from transformers import GenerationConfig

    existing_ids = _get_generation_stop_ids(merged)
    declared_ids = _get_declared_stop_ids(merged)
    stop_ids = list(existing_ids)
    notes = []
    for parent in parents[1:]:
        generation_ids = _get_generation_stop_ids(parent)
        needs_mapping = has_different_tokenizers([merged, parent])
        for token_id in dict.fromkeys([*generation_ids, *_get_declared_stop_ids(parent)]):
            mapped_ids = _map_token_id(token_id, parent, merged) if needs_mapping else [token_id]
            stop_ids += [
                mapped_id
                for mapped_id in mapped_ids
                if token_id in generation_ids or mapped_id not in declared_ids
            ]
            if not mapped_ids and (token := parent.tokenizer.convert_ids_to_tokens(token_id)):
                notes.append(
                    f"The vocabulary of the merge lacks {token!r}, a stop token of {parent.name}. "
                    "The method union includes it."
                )
    if set(stop_ids) == set(existing_ids) or merged.task_class_name:
        return merged, notes
    if merged.generation_config:
        generation_config = copy.deepcopy(merged.generation_config)
    else:
        generation_config = GenerationConfig.from_model_config(merged.config)
    generation_config.eos_token_id = list(dict.fromkeys(stop_ids))
    return replace(merged, generation_config=generation_config), notes


def _get_eos_token_ids(source: object) -> list[int]:
    """Return the `eos_token_id` of a config or tokenizer as a list, which is empty for None."""
    value = getattr(source, "eos_token_id", None)
    return [value] if isinstance(value, int) else list(value or ())


def _get_config_stop_ids(model: LazyCheckpoint) -> list[int]:
    """Return the EOS ids of the config and of its nested text config."""
    return _get_eos_token_ids(model.config) + _get_eos_token_ids(model.config.get_text_config())


def _get_generation_stop_ids(model: LazyCheckpoint) -> list[int]:
    """Return the EOS ids of the generation config, or else those of the config."""
    return _get_eos_token_ids(model.generation_config) or _get_config_stop_ids(model)


def _get_declared_stop_ids(model: LazyCheckpoint) -> list[int]:
    """Return the EOS ids of the config and of the tokenizer."""
    return _get_config_stop_ids(model) + _get_eos_token_ids(model.tokenizer)


def _map_token_id(token_id: int, parent: LazyCheckpoint, merged: LazyCheckpoint) -> list[int]:
    """Return the ids in `merged` that correspond to `token_id` in `parent`.

    Tokens match by text. The EOS tokens of two tokenizers share an embedding row, so match too.
    """
    token = parent.tokenizer.convert_ids_to_tokens(token_id)
    mapped_ids = [merged.tokenizer.get_vocab().get(token)]
    if token_id == parent.tokenizer.eos_token_id:
        mapped_ids.append(merged.tokenizer.eos_token_id)
    return [mapped_id for mapped_id in mapped_ids if mapped_id is not None]
