"""Represent a batch of runs as a prefix tree, so that each distinct hidden state is computed once.

A node is a token in its context. Runs share the nodes of a common prefix. A patched run branches
off at its first patched position. Its nodes become *active* at the first block that the patch can
affect; below that block, each equals the corresponding node of the unpatched run.

Nodes are numbered in depth-first order. So a subtree is a range of indices, and consecutive nodes
can attend only to each other and to the ancestors of the first. That keeps attention linear in the
number of nodes: see `AttentionTiles`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from interp_audit.hooks.interventions import Run, Site, Tokens

IntArray = NDArray[np.int64]
_PAD = -1
_KEY_ALIGNMENT = 8  # GPU attention kernels require the key count to be a multiple of this


@dataclass(frozen=True)
class AttentionTiles:
    """Nodes grouped into tiles of equal width. Each tile attends to its own short list of keys."""

    queries: IntArray  # [tiles, width] nodes; the last tile is padded by repeating the last node
    keys: IntArray  # [tiles, keys] nodes: the tile's queries, then the ancestors of its first query
    key_mask: NDArray[np.bool_]  # [tiles, keys]; False for padding
    key_counts: IntArray  # [tiles] keys before the trailing padding, rounded up to the alignment


class PrefixTree:
    """The nodes of a batch of runs.

    Attributes:
        token: Token id of each node.
        position: Position of each node in its sequence, which is also its depth.
        first_active_layer: For each node, the first block in which it is computed.
        unpatched_node: For each node, the node that it equals below `first_active_layer`.
        last_descendant: For each node, the highest index in its subtree.
        read_nodes: The node of each read position, in the order of the runs.
        replacements: For each patched site, the target nodes and their donor nodes.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        # The matrices below have one row for each unpatched sequence, including the source
        # prompts, and then one row for each patched run.
        patches = [patch for run in runs for patch in run.replace]
        sequence_lengths = {run.tokens: len(run.tokens) for run in runs}
        for patch in patches:
            previous_length = sequence_lengths.get(patch.donor, 0)
            sequence_lengths[patch.donor] = max(previous_length, patch.donor_length)
        sequence_count = len(sequence_lengths)
        row_by_tokens = {tokens: row for row, tokens in enumerate(sequence_lengths)}
        run_rows = np.array([row_by_tokens[run.tokens] for run in runs])
        run_lengths = np.array([len(run.tokens) for run in runs])
        patch_counts = np.array([len(run.replace) for run in runs])
        patched_runs = np.flatnonzero(patch_counts)
        unpatched_rows = np.concatenate([np.arange(sequence_count), run_rows[patched_runs]])
        patched_rows = sequence_count + np.arange(len(patched_runs))
        run_rows[patched_runs] = patched_rows
        tokens = _pad_sequences(sequence_lengths)[unpatched_rows]

        patch_positions = np.array([patch.position for patch in patches], np.int64)
        patch_positions %= np.repeat(run_lengths, patch_counts)
        symbols = tokens.copy()
        first_active_layers = np.zeros_like(tokens)
        if patches:
            patch_offsets = (np.cumsum(patch_counts) - patch_counts)[patched_runs]
            branch_positions = np.minimum.reduceat(patch_positions, patch_offsets)
            # A unique negative symbol makes a patched run branch off at its first patch.
            symbols[patched_rows, branch_positions] = _PAD - 1 - np.arange(len(patched_runs))
            # A patch inside a block needs the nodes up to its position in that block. All other
            # nodes are first needed in the next block.
            layers = np.array([patch.site.layer for patch in patches])[:, None]
            is_inside_block = np.array([patch.site.kind != "resid" for patch in patches])[:, None]
            columns = np.arange(tokens.shape[1])
            is_needed_in_block = is_inside_block & (columns <= patch_positions[:, None])
            patch_layers = np.where(is_needed_in_block, layers, layers + 1)
            run_layers = np.minimum.reduceat(patch_layers, patch_offsets)
            is_in_branch = columns >= branch_positions[:, None]
            first_active_layers[patched_rows] = np.where(is_in_branch, run_layers, 0)

        self._paths, self._first_row, self.position, self.last_descendant = _index_nodes(symbols)
        self.token = tokens[self._first_row, self.position]
        self.first_active_layer = first_active_layers[self._first_row, self.position]
        self.unpatched_node = self._paths[unpatched_rows[self._first_row], self.position]

        read_counts = np.array([len(run.read) for run in runs])
        read_positions = np.fromiter(chain.from_iterable(run.read for run in runs), np.int64)
        read_positions %= np.repeat(run_lengths, read_counts)
        self.read_nodes = self._paths[np.repeat(run_rows, read_counts), read_positions]

        target_nodes = self._paths[np.repeat(run_rows, patch_counts), patch_positions]
        donor_rows = np.array([row_by_tokens[patch.donor] for patch in patches], np.int64)
        donor_positions = np.array([patch.donor_length - 1 for patch in patches], np.int64)
        donor_nodes = self._paths[donor_rows, donor_positions]
        indices_by_site: dict[Site, list[int]] = {}
        for index, patch in enumerate(patches):
            indices_by_site.setdefault(patch.site, []).append(index)
        self.replacements = {
            site: (target_nodes[indices], donor_nodes[indices])
            for site, indices in indices_by_site.items()
        }

    def __len__(self) -> int:
        return len(self.token)

    def get_source_nodes(self, layer: int, after_block: bool) -> IntArray:
        """Map each node to the active node that has its activations in block `layer`.

        With `after_block`, map for the block's output, which includes residual stream patches.
        """
        is_active = self.first_active_layer <= layer
        source_nodes = np.where(is_active, np.arange(len(self)), self.unpatched_node)
        if after_block and (replacement := self.replacements.get(Site("resid", layer))):
            target_nodes, donor_nodes = replacement
            source_nodes[target_nodes] = donor_nodes
        return source_nodes

    def build_tiles(self, nodes: IntArray, width: int) -> AttentionTiles:
        """Group the sorted `nodes`, which must include all their ancestors, into tiles."""
        tile_count = math.ceil(len(nodes) / width)
        indices = np.arange(tile_count * width).reshape(tile_count, width)
        queries = nodes[np.minimum(indices, len(nodes) - 1)]
        ancestor_counts = self.position[queries[:, 0]]
        aligned_counts = np.ceil(ancestor_counts / _KEY_ALIGNMENT).astype(np.int64) * _KEY_ALIGNMENT
        columns = np.arange(aligned_counts.max())
        ancestors = self._paths[self._first_row[queries[:, 0]]].take(columns, axis=1, mode="clip")
        key_mask = np.hstack([indices < len(nodes), columns < ancestor_counts[:, None]])
        keys = np.where(key_mask, np.hstack([queries, ancestors]), nodes[0])
        return AttentionTiles(queries, keys, key_mask, key_counts=width + aligned_counts)


def _pad_sequences(lengths: dict[Tokens, int]) -> IntArray:
    """Truncate each key of `lengths` to its value, and stack them into a right-padded matrix."""
    matrix = np.full((len(lengths), max(lengths.values())), _PAD)
    for row, (tokens, length) in enumerate(lengths.items()):
        matrix[row, :length] = tokens[:length]
    return matrix


def _index_nodes(symbols: IntArray) -> tuple[IntArray, IntArray, IntArray, IntArray]:
    """Number the distinct prefixes of the rows of `symbols` in depth-first order.

    Return the node at each entry of `symbols`, and for each node the first row that contains it,
    its position, and its last descendant.
    """
    order = np.lexsort(symbols.T[::-1])
    symbols = symbols[order]
    is_token = symbols != _PAD
    is_new_node = is_token.copy()
    is_new_node[1:] &= np.logical_or.accumulate(symbols[1:] != symbols[:-1], axis=1)
    rows, positions = np.nonzero(is_new_node)
    paths = np.zeros_like(symbols)
    paths[rows, positions] = np.arange(len(rows))
    paths = np.where(is_token, np.maximum.accumulate(paths), 0)
    last_descendants = np.zeros_like(rows)
    np.maximum.at(last_descendants, paths[is_token], np.repeat(paths.max(1), is_token.sum(1)))
    return paths[np.argsort(order)], order[rows], positions, last_descendants
