"""Convert calibration text between the tokenizers of the parents and of the merge."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from torch import Tensor

from interp_audit.data.row_types import Example
from interp_audit.errors import InputError
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.interventions import Tokens
from interp_audit.inference.sequences import tokenize_examples
from interp_audit.merging.vocabulary.remapping import MIN_SHARED_TOKENS
from interp_audit.models.lazy_checkpoint import LazyCheckpoint

_MIN_SENTENCE_COUNT = 8


def interleave[T](iterables: Iterable[Iterable[T]]) -> list[T]:
    """Return the first item of each iterable, then the second of each, until all are exhausted."""
    return [item for items in zip_longest(*iterables) for item in items if item is not None]


def pack_parallel_sentences(
    datasets: Sequence[Sequence[Example]], models: Sequence[LazyCheckpoint], context_length: int
) -> list[PackedSequences]:
    """Tokenize two parallel `datasets`, each for its model, with one padded sentence per row."""
    first_count, second_count = map(len, datasets)
    if first_count != second_count or first_count < _MIN_SENTENCE_COUNT:
        raise InputError(
            f"The calibration texts have {first_count:,} and {second_count:,} rows. They must be "
            f"row-by-row translations of each other, with at least {_MIN_SENTENCE_COUNT} rows."
        )
    tokenized = [
        _tokenize_truncated(dataset, model, context_length)
        for dataset, model in zip(datasets, models, strict=True)
    ]
    max_length = max(map(len, chain(*tokenized)))
    return [PackedSequences.from_padded_documents(sentences, max_length) for sentences in tokenized]


def _tokenize_truncated(
    examples: Sequence[Example], model: LazyCheckpoint, context_length: int
) -> list[Tokens]:
    """Return the first window of each of `examples`, from the last example to the first."""
    windows = tokenize_examples(examples, model.wrap_tokenizer(), context_length)
    return list({window.row_index: window.ids for window in reversed(windows)}.values())


def pack_shared_tokens(
    samples: Sequence[PackedSequences], other_token_ids: Tensor, start_id: int, context_length: int
) -> list[PackedSequences]:
    """Drop from `samples` the tokens that another parent lacks, and return them in both id spaces.

    `samples` and `start_id` use the first parent's ids. `other_token_ids` [vocabulary] maps those
    to the other parent's ids, or to -1.
    """
    shared_ids = set((other_token_ids >= 0).nonzero()[:, 0].tolist()) - {start_id}
    documents = [
        (start_id, *(token_id for token_id in document if token_id in shared_ids))
        for document in interleave(sequences.split_documents() for sequences in samples)
    ]
    if len(set(chain(*documents))) < MIN_SHARED_TOKENS:
        raise InputError(
            "The parents share too few tokens to be aligned on sampled text. Set `calibration` to "
            "parallel sentences, with one source per parent."
        )
    sequences = PackedSequences.from_documents(documents, context_length)
    return [sequences, replace(sequences, tokens=other_token_ids[sequences.tokens])]


def decode_documents(sequences: PackedSequences, model: LazyCheckpoint) -> list[str]:
    """Return the text of each document in `sequences`, or "" where it is only whitespace."""
    texts = model.tokenizer.backend_tokenizer.decode_batch(sequences.split_documents())
    return [text if text.strip() else "" for text in texts]


def retokenize(
    sequences: PackedSequences, source: LazyCheckpoint, target: LazyCheckpoint
) -> list[Tokens]:
    """Decode `sequences` with the tokenizer of `source`, and encode them with that of `target`.

    A document that ended before the end of its row gets the EOS token, so that `target` learns to
    stop. Empty documents are dropped.
    """
    next_document_starts = sequences.positions.flatten().eq(0).nonzero()[1:, 0]
    row_length = sequences.tokens.shape[1]
    ended_flags = [*(next_document_starts % row_length != 0).tolist(), False]
    eos_id = target.tokenizer.eos_token_id
    texts = target.wrap_tokenizer().encode(decode_documents(sequences, source), any_length=True)
    return [
        (*text.ids, eos_id) if has_ended and eos_id is not None else tuple(text.ids)
        for text, has_ended in zip(texts, ended_flags, strict=True)
        if len(text.ids) > 1
    ]
