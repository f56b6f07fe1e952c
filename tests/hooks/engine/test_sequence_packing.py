"""Compare the prefix tree and packed sequences with sets of prefixes and explicit loops."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp_audit as ia
from interp_audit.hooks.engine.prefix_tree import PrefixTree
from interp_audit.hooks.engine.sequence_packing import PackedSequences

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1)


@given(sequences, st.integers(1, 5))
def test_tree_has_each_prefix_once_and_tiles_contain_all_ancestors(texts, width):
    prefixes = sorted({text[:end] for text in texts for end in range(1, len(text) + 1)})
    tree = PrefixTree([ia.Run(text) for text in texts])
    assert tree.token.tolist() == [prefix[-1] for prefix in prefixes]
    assert tree.position.tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert [prefixes[node] for node in tree.read_nodes] == texts
    tiles = tree.build_tiles(np.arange(len(tree)), width)
    assert set(tiles.queries.flat) == set(range(len(prefixes)))
    for queries, keys, key_mask in zip(tiles.queries, tiles.keys, tiles.key_mask, strict=True):
        for query in queries:
            attended = sorted(
                prefixes[key] for key in keys[key_mask] if key <= query <= tree.last_descendant[key]
            )
            assert attended == [prefixes[query][: end + 1] for end in range(len(prefixes[query]))]


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=5),
    st.integers(2, 9),
    st.none() | st.integers(1, 5),
)
def test_packed_token_attends_only_within_its_document(lengths, width, window):
    rows = PackedSequences.from_documents([(0, *[1] * length) for length in lengths], width)
    for tokens, mask in zip(
        rows.tokens.tolist(), rows.build_attention_mask(window).tolist(), strict=True
    ):
        assert mask == [
            [
                key <= query < key + (window or width) and 0 not in tokens[key + 1 : query + 1]
                for key in range(width)
            ]
            for query in range(width)
        ]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(2, 12))
def test_packing_preserves_token_order(lengths, width):
    token_ids = iter(range(1, 1000))
    documents = [(0, *(next(token_ids) for _ in range(length))) for length in lengths]
    rows = PackedSequences.from_documents(documents, width)
    assert rows.tokens[rows.tokens > 0][: sum(lengths)].tolist() == list(range(1, sum(lengths) + 1))
    assert torch.equal(rows.tokens == 0, rows.positions == 0) and not rows.positions[:, 0].any()
