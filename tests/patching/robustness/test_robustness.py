import copy
import math

import numpy as np
import pytest
from scipy import stats

import interp_audit as ia
from interp_audit.patching.robustness.agreement import compute_scaling_steps
from interp_audit.patching.robustness.scores import PairScore
from interp_audit.patching.robustness.summaries import OperatorScores
from tests.helpers.model_factory import create_model, encode_text, get_tokenizer
from tests.helpers.reference_forward import compute_entropy, compute_logits


def compute_reference_k(reference_model, original, modified):
    before, after = (
        compute_entropy(compute_logits(reference_model, encode_text(text))[-1])
        for text in (original, modified)
    )
    return math.log(2) - (after - before).item()


def test_scores_match_reference_for_all_operators(any_family):
    reference_model, model = any_family
    result = ia.robustness([model], n=4, operator="all")
    [scores] = result.models
    assert len(result.pairs) == 24 and len(result.summary) == 6
    for index, pair in enumerate(result.pairs):
        p, q = (
            compute_logits(reference_model, encode_text(text))[-1].double().softmax(-1).numpy()
            for text in (pair.original, pair.modified)
        )
        k = math.log(2) - (stats.entropy(q) - stats.entropy(p))
        assert scores.k[index] == pytest.approx(k, abs=2e-5)
        assert scores.kl[index] == pytest.approx(stats.entropy(p, q), abs=2e-5)
        assert scores.flipped[index] == (p.argmax() != q.argmax())
    assert scores.sharpened == np.mean(np.array(scores.k) > math.log(2))
    assert result.summary[1].mean_k == pytest.approx(np.mean(scores.k[4:8]))


def test_k_by_distance_equals_k_of_truncated_texts(reference_model, model):
    pair = ("So the cat sat, café 😀 down", "So thecat sat, café 😀 down")
    result = ia.robustness(model, pairs=[pair])
    truncated_pairs = [
        [text.rsplit(" ", word_count)[0] for text in pair] for word_count in range(4, -1, -1)
    ]
    expected = pytest.approx(
        [compute_reference_k(reference_model, *texts) for texts in truncated_pairs], abs=2e-5
    )
    assert result.models[0].k_by_distance == [expected]
    assert [row.mean_k for row in result.by_distance] == expected


def test_pair_with_same_tokens_does_not_sharpen(model):
    result = ia.robustness(model, pairs=[("the cat", "the cat")])
    assert (result.models[0].k, result.models[0].sharpened) == ([math.log(2)], 0)
    assert result.summary[0].same_tokens == 1


def test_agreement_and_controls_equal_scipy(model_directories):
    result = ia.robustness(model_directories, n=40)
    scores = {model.model: model for model in result.models}
    assert len(result.agreement) == 3
    for row in result.agreement:
        a, b = scores[row.a].k, scores[row.b].k
        assert row.r == pytest.approx(stats.pearsonr(a, b).statistic)
        assert (row.p < 0.05) == (row.r_interval[0] * row.r_interval[1] > 0)
        assert row.spearman == pytest.approx(stats.spearmanr(a, b).statistic)
        assert row.n == 40 and row.r_interval[0] < row.r < row.r_interval[1]
    one_tokenizer, two_tokenizers, _ = result.controls
    assert one_tokenizer.token_count.n == 40 and one_tokenizer.token_rank.r is None
    a, b = scores[model_directories[0]], scores[model_directories[2]]
    has_same_counts = [x == y for x, y in zip(a.token_counts, b.token_counts, strict=True)]
    assert 2 < two_tokenizers.token_count.n == sum(has_same_counts) < 40
    expected = stats.pearsonr(
        np.array(a.k)[has_same_counts], np.array(b.k)[has_same_counts]
    ).statistic
    assert two_tokenizers.token_count.r == pytest.approx(expected)
    rank_difference = np.subtract(a.token_rank, b.token_rank)
    expected = stats.pearsonr(stats.zscore(a.k) - stats.zscore(b.k), rank_difference).statistic
    assert two_tokenizers.token_rank.r == pytest.approx(expected)


def test_added_token_causes_no_spurious_rank_correlation(model):
    padded_tokenizer = copy.deepcopy(get_tokenizer())
    padded_tokenizer.add_special_tokens({"pad_token": "<pad>"})
    other = ia.HookedTransformer.from_pretrained(
        create_model("llama", seed=1), tokenizer=padded_tokenizer
    )
    assert ia.robustness([model, other], n=20).controls[0].token_rank.r is None


@pytest.mark.parametrize(("suffix", "expected_index"), [("", 0), (" (1)", 0), (" (2)", 1)])
def test_reference_selects_among_repeated_names(model, suffix, expected_index):
    result = ia.robustness([model, model], n=2, reference=(model.name + suffix).upper())
    names = [scores.model for scores in result.models]
    assert names == [f"{model.name} (1)", f"{model.name} (2)"]
    assert [step.a for step in result.scaling] == [names[expected_index]]


def test_unknown_tokens_are_counted(reference_model):
    tokenizer = copy.deepcopy(get_tokenizer())
    tokenizer.add_special_tokens({"unk_token": "<unk>"})
    model = ia.HookedTransformer.from_pretrained(reference_model, tokenizer=tokenizer)
    pairs = [("a<unk>", "a b")]
    assert ia.patch(model, pairs=pairs).unk_rate == 0.25
    assert "25.00% of the tokens are unknown" in str(ia.robustness(model, pairs=pairs))


def test_scaling_sweep_marks_sign_change():
    rng = np.random.default_rng(0)
    common_effect = rng.normal(size=80)

    def create_scores(name, weight):
        scores = [
            PairScore.model_construct(k=k) for k in weight * common_effect + rng.normal(size=80)
        ]
        return OperatorScores(name, "merge", scores, list(map(str, range(80))), 0)

    others = [create_scores("large", 2), create_scores("small", -1), create_scores("medium", -2)]
    steps = compute_scaling_steps(
        create_scores("reference", 2), others, {"small": 1, "medium": 2, "large": 3}
    )
    assert [step.b for step in steps] == ["small", "medium", "large"]
    assert [step.sign_change for step in steps] == [False, False, True]
    assert steps[2].clear_sign_change
