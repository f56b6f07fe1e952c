import torch
from scipy.stats import chisquare

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.inference.sampling import sample_sequences_from_model
from tests.helpers.model_factory import create_model, wrap_model
from tests.helpers.reference_forward import compute_logits


def test_other_weights_match_transformers_on_packed_documents(any_family):
    reference_model, model = any_family
    other_model, functional_model = (
        create_model(reference_model.config.model_type, seed=1),
        FunctionalModel(model.to_lazy_checkpoint()),
    )
    weights = functional_model.load_weights(wrap_model(other_model).to_lazy_checkpoint())
    documents = [(0, *range(5, 14)), (0, 4, 2, 9, 9, 7)]
    actual = functional_model.compute_logits(
        weights[-1],
        functional_model.compute_final_hidden_states(
            weights, PackedSequences.from_documents(documents, 16)
        ),
    )
    expected = torch.cat([compute_logits(other_model, tokens) for tokens in documents])
    torch.testing.assert_close(actual.log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=0)
    template_logits = model(torch.tensor([documents[0]]))[0]
    torch.testing.assert_close(
        template_logits, compute_logits(reference_model, documents[0]), atol=1e-4, rtol=0
    )


def test_sampling_follows_model_distribution_and_restarts_after_end_token(reference_model, model):
    probabilities = compute_logits(reference_model, (0,))[0].double().softmax(-1)
    end_ids = set(probabilities.argsort()[-60:].tolist())
    rows = sample_sequences_from_model(model.engine, 0, end_ids, (1500, 12), seed=0)
    assert not end_ids & set(rows.tokens[rows.positions > 0].tolist())
    restarted = rows.positions[:, 1:-1] == 0
    counts = rows.tokens[:, 2:][restarted].bincount(minlength=len(probabilities))
    probabilities[0] += probabilities[list(end_ids - {0})].sum()
    probabilities[list(end_ids - {0})] = 0
    bins = probabilities.argsort(descending=True).tensor_split([1, 50, 120, 250])
    observed, expected = (
        torch.stack([x[part].sum() for part in bins]) for x in (counts, probabilities)
    )
    assert counts.sum() > 3000 and chisquare(observed, expected * counts.sum()).pvalue > 1e-3
