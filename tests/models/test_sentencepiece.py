"""A checkpoint with only tokenizer.model, compared with the sentencepiece library."""

import json
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from interp_audit.models.loading import load_tokenizer
from tests.helpers.model_factory import create_model

SENTENCES = read_sentences("sample")
TEXTS = [
    *SENTENCES,
    *(text.replace(" ", spaces, 2) for text in SENTENCES[:20] for spaces in ("  ", "\n", "", "\t")),
    *(f"{spaces}The cat{spaces}" for spaces in (" ", "  ", "\n", " \n ")),
    *("", " ", "Café ﬁn ½ 猫猫 🙂", "a<0x41>b", "<sep>The<sep> cat <sep>", "\n\n\nb"),
]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
SYMBOLS = {"user_defined_symbols": ["<sep>", "\n", "\n\n"]}
TRAINER_OPTIONS = {
    "llama": LLAMA,
    "gemma": LLAMA | SYMBOLS | {"add_dummy_prefix": False},
    "prefix_and_symbols": LLAMA | SYMBOLS,
    "nfkc_bpe": {"model_type": "bpe"},
    "nfkc_unigram": {"model_type": "unigram"} | SYMBOLS,
    "byte_unigram": LLAMA | {"model_type": "unigram"},
}


def create_checkpoint(options, **settings):
    Path("checkpoint").mkdir()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*SENTENCES, *["if x < 41 or y > 0"] * 20]),
        model_prefix="checkpoint/tokenizer",
        vocab_size=500,
        minloglevel=3,
        num_threads=1,
        **options,
    )
    settings = {"tokenizer_class": "LlamaTokenizer"} | settings
    Path("checkpoint/tokenizer_config.json").write_text(json.dumps(settings))
    return SentencePieceProcessor("checkpoint/tokenizer.model")


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("variant", TRAINER_OPTIONS)
def test_tokens_equal_sentencepiece(variant, legacy):
    processor = create_checkpoint(TRAINER_OPTIONS[variant], legacy=legacy)
    tokenizer = load_tokenizer(Path("checkpoint"), "checkpoint")
    for text in TEXTS:
        assert encode_text(tokenizer, text) == processor.encode(text), text
    assert tokenizer.decode(processor.encode(SENTENCES[0])) == SENTENCES[0]


@pytest.mark.parametrize("family", ["mistral", "llama", "gemma2"])
def test_tokens_and_offsets_are_preserved_by_export(family):
    processor = create_checkpoint(LLAMA, legacy=False)
    create_model(family).save_pretrained("checkpoint")
    model = ia.HookedTransformer.from_pretrained("checkpoint")
    for loaded in (model, ia.HookedTransformer.from_pretrained(model.save("exported"))):
        leading_space, double_space = loaded.tokens.encode([" The  cat sat", "The  ferry leaves"])
        assert list(leading_space.ids) == [
            processor.bos_id(),
            *processor.encode(leading_space.text),
        ]
        for index, token in enumerate(double_space.ids[2:], 2):
            assert double_space.get_token_text(index) == processor.id_to_piece(token).replace(
                "▁", " "
            )


@pytest.mark.parametrize("legacy", [True, False])
def test_dummy_prefix_follows_a_special_token_only_in_legacy_mode(legacy):
    processor = create_checkpoint(LLAMA, legacy=legacy)
    tokenizer, expected = load_tokenizer(Path("checkpoint"), "checkpoint"), processor.encode("the")
    text = "<s>the</s>the" if legacy else "<s> the</s> the"
    assert encode_text(tokenizer, text) == [1, *expected, 2, *expected]


def test_added_tokens_and_chat_template_are_read_from_the_settings():
    contents = {1: "<s>", 3: "<|tool|>", 500: "<|im_end|>", 503: "<|im_start|>"}
    processor = create_checkpoint(
        LLAMA | {"control_symbols": ["<reserved>"]},
        added_tokens_decoder={
            index: {"content": content, "special": True, "normalized": True}
            for index, content in contents.items()
        },
        eos_token="<|im_end|>",
        chat_template="{{ bos_token }}<|im_start|>{{ messages[0].content }}<|tool|>{{ eos_token }}",
    )
    tokenizer = load_tokenizer(Path("checkpoint"), "checkpoint")
    text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert encode_text(tokenizer, text) == [1, 503, *processor.encode("Hi"), 3, 500]
    assert tokenizer.eos_token_id == 500


def test_unsupported_trainer_option_is_rejected():
    create_checkpoint(LLAMA | {"treat_whitespace_as_suffix": True})
    with pytest.raises(ia.InputError, match="treat_whitespace_as_suffix"):
        load_tokenizer(Path("checkpoint"), "checkpoint")
