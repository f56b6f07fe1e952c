"""Reproduce the special cases of published checkpoints with tiny models."""

import copy
import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, pre_tokenizers

import interp_audit as ia
from interp_audit.data.row_types import Chat
from interp_audit.inference.sequences import tokenize_examples
from tests.helpers.model_factory import (
    create_model,
    encode_text,
    get_tokenizer,
    save_checkpoint,
    wrap_model,
    wrap_with_chat_template,
)
from tests.helpers.reference_forward import compute_logits, get_blocks

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


def wrap_with_template(reference_model, template):
    model = wrap_with_chat_template(reference_model)
    model.tokenizer.chat_template = template
    return model


def test_tokenizer_json_takes_precedence_over_tokenizer_class(reference_model):
    directory = Path(save_checkpoint(reference_model, "smol"))
    backend = Tokenizer.from_file(str(directory / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("h", "isolated"), backend.pre_tokenizer]
    )
    backend.save(str(directory / "tokenizer.json"))
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    overrides = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "</s>", "unk_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | overrides))
    model = ia.HookedTransformer.from_pretrained(directory)
    reloaded = ia.HookedTransformer.from_pretrained(model.save("again"))
    expected = [0, *backend.encode("in the north").ids]
    assert expected != list(encode_text("in the north"))
    assert [m.to_tokens("in the north")[0].tolist() for m in (model, reloaded)] == [expected] * 2


def test_empty_thinking_block_is_not_scored(reference_model):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<think></think>"
        "{% endif %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    model = wrap_with_template(reference_model, template)
    [sequence] = tokenize_examples([Chat(MESSAGES)], model.tokens)
    assert model.to_string(sequence.ids[sequence.target_start :]) == "Yes"


def test_chat_template_uses_a_fixed_date(reference_model):
    template = "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
    assert (
        wrap_with_template(reference_model, template).tokens.render_chat(MESSAGES, False)
        == "26 Jul 2024"
    )


def test_end_of_turn_token_is_not_used_as_start_token(reference_model):
    qwen = copy.deepcopy(get_tokenizer())
    qwen.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"})
    model = ia.HookedTransformer.from_pretrained(reference_model, tokenizer=qwen)
    assert model.to_str_tokens("A")[0] == "<|endoftext|>"


@pytest.mark.parametrize("name", ["pythia-2.8b@step0", "EleutherAI/pythia-12b@step58000"])
def test_pythia_revisions_with_final_weights_are_rejected(name):
    with pytest.raises(ia.InputError, match="weights of the final model"):
        ia.HookedTransformer.from_pretrained(name)


def test_prepend_bos_false_keeps_an_explicit_start_token(model):
    assert model.to_tokens("</s>The cat", prepend_bos=False).tolist() == [[*encode_text("The cat")]]
    assert model.to_str_tokens("</s>A", prepend_bos=False) == ["</s>", "A"]
    with pytest.raises(ia.InputError, match="empty text"):
        model("", prepend_bos=False)


def test_generate_respects_end_tokens_and_return_type():
    reference_model, prompt = (create_model("llama"), encode_text("The cat"))
    first_token = compute_logits(reference_model, prompt)[-1].argmax().item()
    reference_model.generation_config.eos_token_id = [0, first_token]
    model = wrap_model(reference_model)
    assert model.generate("The cat", do_sample=False, return_type="tokens").tolist() == [
        [*prompt, first_token]
    ]
    text = model.generate(torch.tensor(prompt), do_sample=False, return_type="str")
    assert text == model.to_string([*prompt, first_token])
    ids, logits = model.generate("The cat", do_sample=False, output_logits=True).values()
    assert ids[0, -1] == logits[0].argmax() == first_token


def test_replaced_module_takes_effect_in_the_engine():
    reference_model = create_model("llama")
    model, text = (wrap_model(reference_model), encode_text("The cat sat"))
    model.blocks[1].mlp.original_component.act_fn = get_blocks(reference_model)[1].mlp.act_fn = (
        torch.nn.Tanh()
    )
    actual = model.engine.read([ia.Run(text)], lambda log_probs: log_probs)[0]
    torch.testing.assert_close(
        actual, compute_logits(reference_model, text)[-1].log_softmax(-1), atol=1e-4, rtol=0
    )
