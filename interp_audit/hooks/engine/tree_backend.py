"""Run a prefix tree through the blocks, computing only the nodes that are active in each.

Per-token operations process the active nodes as one [nodes, channels] matrix. For attention, the
nodes are grouped into short tiles, each with the keys of its own ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interp_audit.hooks.block import Block
from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.engine.prefix_tree import IntArray, PrefixTree
from interp_audit.hooks.interventions import Site
from interp_audit.models.device_profile import get_device_profile


def choose_tile_width(max_length: int) -> int:
    """Return the number of queries per attention tile, for sequences of up to `max_length`.

    Wider tiles compute more masked scores between unrelated nodes; narrower ones copy more keys.
    """
    return min(max(max_length // 128 * 32, 32), 256)


def run_prefix_tree(
    network: BridgeAdapter, tree: PrefixTree, sites: Sequence[Site]
) -> dict[Site, Tensor]:
    """Return each site's activations at the tree's read positions, as [reads, channels]."""
    return _TreeForwardPass(network, tree, sites).run_blocks()


@dataclass(frozen=True)
class _TileBatch:
    """The tiles of one attention call. Indices refer to rows of the matrix of active nodes."""

    query_indices: Tensor  # [tiles, width]
    key_indices: Tensor  # [tiles, keys]
    mask: Tensor  # [tiles, width, keys]


class AttentionPlan:
    """The tiles and masks for attention among `active_nodes`, batched by similar key count."""

    def __init__(
        self, tree: PrefixTree, active_nodes: IntArray, device: torch.device, window: int | None
    ) -> None:
        self.tree = tree
        self.device = device
        self.window = window
        self.row_indices = _map_nodes_to_rows(tree, active_nodes)
        width = choose_tile_width(int(tree.position.max()))
        self.tiles = tree.build_tiles(active_nodes, width)

        profile = get_device_profile(device)
        key_counts = self.tiles.key_counts
        buckets = (np.log(key_counts / width) // np.log(profile.key_count_ratio)).astype(int)
        order = np.argsort(buckets, kind="stable")
        self.batches = []
        for tile_indices in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
            key_count = int(key_counts[tile_indices].max())
            batch_size = max(1, profile.attention_score_count // (width * key_count))
            self.batches += [
                self._build_batch(tile_indices[start : start + batch_size], key_count)
                for start in range(0, len(tile_indices), batch_size)
            ]
        # For each row of the active nodes, its row in the concatenated outputs of the batches.
        self.output_indices = (np.argsort(order)[:, None] * width + np.arange(width)).ravel()

    def _build_batch(self, tile_indices: IntArray, key_count: int) -> _TileBatch:
        """Build the indices and a mask in which a node attends to itself and its ancestors."""
        tree = self.tree
        to_device = partial(_to_device, self.device)
        queries = self.tiles.queries[tile_indices]
        keys = self.tiles.keys[tile_indices, :key_count]
        key_mask = self.tiles.key_mask[tile_indices, :key_count]
        subtree_starts = to_device(keys)[:, None]
        subtree_ends = to_device(np.where(key_mask, tree.last_descendant[keys], -1))[:, None]
        query_nodes = to_device(queries)[:, :, None]
        mask = (subtree_starts <= query_nodes) & (query_nodes <= subtree_ends)
        if self.window is not None:
            before_window = to_device(tree.position[queries] - self.window)[:, :, None]
            mask &= to_device(tree.position[keys])[:, None] > before_window
        return _TileBatch(
            to_device(self.row_indices[queries]), to_device(self.row_indices[keys]), mask
        )

    def attend(self, block: Block, q: Tensor, k: Tensor, v: Tensor, nodes: IntArray) -> Tensor:
        """Return the head outputs at `nodes`. The inputs are [active nodes, heads, d_head]."""
        batch_outputs = [
            block.attend(
                _gather_rows(q, batch.query_indices),
                _gather_rows(k, batch.key_indices),
                _gather_rows(v, batch.key_indices),
                batch.mask,
            )
            for batch in self.batches
        ]
        outputs = torch.cat(batch_outputs) if len(batch_outputs) > 1 else batch_outputs[0]
        indices = _to_device(self.device, self.output_indices[self.row_indices[nodes]])
        return _gather_rows(outputs.flatten(0, 1), indices)


class _TreeForwardPass:
    """The state of one forward pass over a prefix tree."""

    def __init__(self, network: BridgeAdapter, tree: PrefixTree, sites: Sequence[Site]) -> None:
        self.network = network
        self.tree = tree
        self.sites = set(sites)
        self.captured = dict.fromkeys(sites, torch.empty(0))
        self.patched_sites_by_layer: dict[int, list[Site]] = {}  # excludes the residual stream
        for site in tree.replacements:
            if site.kind != "resid":
                self.patched_sites_by_layer.setdefault(site.layer, []).append(site)
        self.device = network.embedding.device
        self.row_indices = np.arange(len(tree))  # each node's row in the current activations

    def run_blocks(self) -> dict[Site, Tensor]:
        """Run the blocks up to the highest captured one, and return the captured activations."""
        network, tree = self.network, self.tree
        last_layer = max(site.layer for site in self.sites)
        residual, rotary = network.embed(
            self._to_device(tree.token), self._to_device(tree.position)
        )
        previous_plan_key = None
        for layer in range(last_layer + 1):
            self.device = network.get_layer_device(layer)
            window = network.sliding_windows[layer]
            active_nodes = np.flatnonzero(tree.first_active_layer <= layer)
            plan_key = (len(active_nodes), self.device, window)
            if plan_key != previous_plan_key:
                plan = AttentionPlan(tree, active_nodes, self.device, window)
                active_rotary = rotary and rotary.select_tokens(self._to_device(active_nodes))
                previous_plan_key = plan_key

            block = network.create_block(layer, partial(self._patch_and_capture, layer))
            residual = self._select_nodes(residual, active_nodes)
            self.row_indices = plan.row_indices
            residual, (q, k, v) = block.project_qkv(residual, active_rotary)
            # In the last block, nodes that are not read only provide keys and values.
            output_nodes = self._find_required_nodes(layer) if layer == last_layer else active_nodes
            residual = self._select_nodes(residual, output_nodes)
            self.row_indices = _map_nodes_to_rows(tree, output_nodes)
            residual = block.apply_output_and_mlp(
                residual, plan.attend(block, q, k, v, output_nodes)
            )
            # Residual stream patches need no copy: the target node points to its donor's row.
            self.row_indices = self.row_indices[tree.get_source_nodes(layer, after_block=True)]

            site = Site("resid", layer)
            if site in self.sites:
                self.captured[site] = _gather_rows(residual, self._get_rows(tree.read_nodes))
        return self.captured

    def _select_nodes(self, residual: Tensor, nodes: IntArray) -> Tensor:
        """Return the rows of `residual` for `nodes`, on the current device."""
        rows = self.row_indices[nodes]
        residual = residual.to(self.device)
        if np.array_equal(rows, np.arange(len(residual))):
            return residual
        return _gather_rows(residual, self._to_device(rows))

    def _find_required_nodes(self, layer: int) -> IntArray:
        """Return the nodes that are read at `layer`, and the targets and donors of its patches."""
        tree = self.tree
        node_groups = [
            tree.get_source_nodes(layer, after_block=False)[tree.read_nodes],
            tree.get_source_nodes(layer, after_block=True)[tree.read_nodes],
        ]
        for site in self.patched_sites_by_layer.get(layer, ()):
            node_groups.extend(tree.replacements[site])
        return np.unique(np.concatenate(node_groups))

    def _patch_and_capture(self, layer: int, kind: str, activations: Tensor) -> Tensor:
        """Apply the patches at a site inside a block, and then capture it if that is requested."""
        tree = self.tree
        layer_sites = self.patched_sites_by_layer.get(layer, ())
        if patched_sites := [site for site in layer_sites if site.kind == kind]:
            unpatched = activations
            activations = unpatched.clone()
            for site in patched_sites:
                target_rows, donor_rows = map(self._get_rows, tree.replacements[site])
                channels = self.network.get_channel_slice(site)
                activations[target_rows, channels] = unpatched[donor_rows, channels]
        for site in self.sites:
            if site.layer == layer and site.kind == kind and kind != "resid":
                nodes = tree.get_source_nodes(layer, after_block=False)[tree.read_nodes]
                channels = self.network.get_channel_slice(site)
                self.captured[site] = activations[self._get_rows(nodes), channels]
        return activations

    def _get_rows(self, nodes: IntArray) -> Tensor:
        """Return the row indices of `nodes` in the current activations."""
        return _to_device(self.device, self.row_indices[nodes])

    def _to_device(self, array: IntArray) -> Tensor:
        return _to_device(self.device, array)


def _map_nodes_to_rows(tree: PrefixTree, nodes: IntArray) -> IntArray:
    """Return each tree node's index in `nodes`, or 0 if it is not among them."""
    row_indices = np.zeros(len(tree), np.int64)
    row_indices[nodes] = np.arange(len(nodes))
    return row_indices


def _to_device(device: torch.device, array: IntArray) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _gather_rows(source: Tensor, indices: Tensor) -> Tensor:
    """Return `source[indices]`, using the faster `index_select` kernel."""
    return source.index_select(0, indices.flatten()).unflatten(0, indices.shape)
