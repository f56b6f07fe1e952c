"""The merge's vocabulary, and the mapping of each parent's embedding rows into it."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.kernels import linear
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights, WeightAndBias

MIN_SHARED_TOKENS = 16
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NEIGHBOR_COUNT = 16
_RIDGE_PENALTY = 0.1  # relative to the diagonal of the Gram matrix
_ROW_CHUNK_SIZE = 2048


def is_byte_level(model: LazyCheckpoint) -> bool:
    """Return whether the tokenizer of `model` has a byte-level pre-tokenizer."""
    return '"ByteLevel"' in json.dumps(model.wrap_tokenizer().get_definition()["pre_tokenizer"])


def _decode_token_bytes(model: LazyCheckpoint) -> dict[int, bytes]:
    """Return the bytes that each token id encodes.

    Byte-fallback tokens come first, so that regular tokens override them in the inverse mapping.
    """
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    byte_level = is_byte_level(model)
    added_tokens = model.tokenizer.get_added_vocab()

    def decode_token(token: str) -> bytes:
        if byte_level and token not in added_tokens and byte_by_character.keys() >= set(token):
            return bytes(byte_by_character[character] for character in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode()

    ids = model.tokenizer.get_vocab()
    tokens = sorted(ids, key=lambda token: (not _BYTE_TOKEN.match(token), ids[token]))
    return {ids[token]: decode_token(token) for token in tokens}


def get_special_token_ids(model: LazyCheckpoint) -> tuple[int | None, ...]:
    """Return the ids of the unknown, EOS and start tokens, with None for a missing one."""
    tokenizer = model.wrap_tokenizer()
    return tokenizer.unknown_id, tokenizer.backend.eos_token_id, tokenizer.start_id


def map_token_ids(source: LazyCheckpoint, target: LazyCheckpoint) -> Tensor:
    """Return the id in `target` of each embedding row of `source`, or -1 where there is none.

    Tokens match by the bytes that they encode, and special tokens by their role.
    """
    target_id_by_bytes = {text: index for index, text in _decode_token_bytes(target).items()}
    mapping = {
        source_id: target_id_by_bytes.get(text, -1)
        for source_id, text in _decode_token_bytes(source).items()
    }
    if is_byte_level(source) == is_byte_level(target):  # an identical token string takes precedence
        target_ids = target.tokenizer.get_vocab()
        for token, source_id in source.tokenizer.get_vocab().items():
            if token in target_ids:
                mapping[source_id] = target_ids[token]
    special_pairs = zip(get_special_token_ids(source), get_special_token_ids(target), strict=True)
    for source_id, target_id in special_pairs:
        if source_id is not None and target_id is not None:
            mapping[source_id] = target_id
    token_ids = torch.tensor([mapping.get(index, -1) for index in range(source.config.vocab_size)])
    return token_ids.masked_fill(token_ids >= target.config.vocab_size, -1)


def compute_vocabulary_overlap(a: LazyCheckpoint, b: LazyCheckpoint) -> float:
    """Return the fraction of the tokens of `a` that `b` also has."""
    return int((map_token_ids(a, b) >= 0).sum()) / min(len(a.tokenizer), a.config.vocab_size)


@dataclass(frozen=True)
class MergedVocabulary:
    template: LazyCheckpoint  # has the merge's config and tokenizer
    parent_token_ids: Tensor  # [parents, vocabulary]: each token's id in each parent, or -1
    estimates_missing_rows: bool = False  # otherwise they are copied from the first parent

    @classmethod
    def from_identity_mapping(cls, parents: Sequence[LazyCheckpoint]) -> MergedVocabulary:
        """Pair the parents' rows by index, whichever tokens they represent."""
        return cls(parents[0], torch.arange(parents[0].config.vocab_size).repeat(len(parents), 1))

    @classmethod
    def from_anchor(cls, parents: Sequence[LazyCheckpoint]) -> MergedVocabulary:
        """Use the vocabulary of the anchor, `parents[0]`, and match the others' tokens to it."""
        anchor, *others = parents
        other_ids = [map_token_ids(anchor, other) for other in others]
        return cls(anchor, torch.stack([torch.arange(anchor.config.vocab_size), *other_ids]))

    @classmethod
    def from_union(cls, parents: Sequence[LazyCheckpoint], tokenizer: object) -> MergedVocabulary:
        """Use the vocabulary of `tokenizer`, which has the tokens of all `parents`."""
        template = replace(parents[0], config=copy.deepcopy(parents[0].config), tokenizer=tokenizer)
        token_count = len(template.tokenizer)
        template.config.vocab_size = max(token_count, template.config.vocab_size)
        token_ids = torch.stack([map_token_ids(template, parent) for parent in parents])
        # The first parent's padding rows, which have no token, keep their indices.
        token_ids[0, token_count:] = torch.arange(token_count, template.config.vocab_size)
        return cls(template, token_ids, estimates_missing_rows=True)

    def remap_embeddings(self, parents: Sequence[ModelWeights]) -> list[ModelWeights]:
        """Return `parents` with their embedding and unembedding rows in the merge's vocabulary."""
        embeddings = self._remap_rows([parent[-1]["embed"].weight for parent in parents])
        unembeddings = self._remap_rows([parent[-1]["unembed"].weight for parent in parents])
        remapped = []
        for parent, embedding, unembedding in zip(parents, embeddings, unembeddings, strict=True):
            *layers, non_layer_weights = parent
            matrices = {"embed": WeightAndBias(embedding), "unembed": WeightAndBias(unembedding)}
            remapped.append([*layers, non_layer_weights | matrices])
        return remapped

    def remap_token_ids(self, sequences: PackedSequences, parent_index: int) -> PackedSequences:
        """Convert a parent's `sequences` to the merge's ids. Unmapped tokens get the start id."""
        parent_ids = self.parent_token_ids[parent_index].to(sequences.tokens.device)
        has_token = parent_ids >= 0
        start_id = self.template.wrap_tokenizer().start_id
        parent_size = max(int(parent_ids.max()), int(sequences.tokens.max())) + 1
        merged_ids = parent_ids.new_full((parent_size,), start_id)
        merged_ids[parent_ids[has_token]] = has_token.nonzero()[:, 0]
        tokens = merged_ids[sequences.tokens].masked_fill(sequences.positions == 0, start_id)
        return replace(sequences, tokens=tokens)

    def _remap_rows(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Reorder the rows of one matrix per parent, and fill those of tokens that it lacks."""
        token_ids = self.parent_token_ids.to(matrices[0].device)
        masks = token_ids >= 0
        remapped = [matrix[ids] for matrix, ids in zip(matrices, token_ids, strict=True)]
        pairs = list(zip(remapped, masks, strict=True))
        if not self.estimates_missing_rows:
            return [matrix.where(mask[:, None], remapped[0]) for matrix, mask in pairs]
        for matrix, mask in pairs:
            missing = ~mask
            for source_matrix, source_mask in pairs:
                estimable = missing & source_mask
                if estimable.any():
                    shared = mask & source_mask
                    matrix[estimable] = estimate_embeddings(
                        source_matrix[estimable], source_matrix[shared], matrix[shared]
                    )
                    missing = missing & ~estimable
            matrix[missing] = matrix[mask].mean(0)  # no parent has an embedding for these
        return remapped


def estimate_embeddings(
    source_rows: Tensor, shared_source_rows: Tensor, shared_target_rows: Tensor
) -> Tensor:
    """Map `source_rows` [n, d_model] from one parent's embedding space to another's.

    Each row is ridge-regressed on its nearest `shared_source_rows`. The coefficients are then
    applied to `shared_target_rows`, the other parent's embeddings of the same tokens.
    """
    if len(shared_source_rows) < 2:
        raise InputError("The vocabularies share no tokens, so no embedding can be estimated.")
    source_mean, target_mean = shared_source_rows.mean(0), shared_target_rows.mean(0)
    centered_source = shared_source_rows - source_mean
    centered_target = shared_target_rows - target_mean
    directions = torch.nn.functional.normalize(centered_source)
    neighbor_count = min(_NEIGHBOR_COUNT, len(centered_source))
    estimates = []
    for rows in (source_rows - source_mean).split(_ROW_CHUNK_SIZE):
        neighbors = linear(rows, directions).topk(neighbor_count).indices
        basis = centered_source[neighbors]
        gram = basis @ basis.mT
        gram.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE_PENALTY).add_(1e-12)
        coefficients = torch.linalg.solve(gram, basis @ rows[:, :, None])
        estimates.append((coefficients.mT @ centered_target[neighbors])[:, 0])
    return torch.cat(estimates) + target_mean
