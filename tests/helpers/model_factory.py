"""Tiny random models of every supported architecture, and their tokenizers."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import interp_audit as ia
from interp_audit.data.sources import read_sentences

VOCABULARY, LAYERS, HEADS = 600, 3, 4
_SHAPE = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
_NEOX = {"intermediate_size": 48}
_GROUPED = {**_NEOX, "num_key_value_heads": 2}
_WINDOWED = {**_GROUPED, "sliding_window": 5}  # shorter than the test sentences
_SOME_WINDOWED = {**_WINDOWED, "use_sliding_window": True, "max_window_layers": 1}
SETTINGS = {
    "gpt2": {},
    "gpt_neox": _NEOX,
    "llama": _GROUPED,
    "mistral": _WINDOWED,
    "qwen2": _SOME_WINDOWED,
    "qwen3": {**_SOME_WINDOWED, "head_dim": 12},
    "gemma2": {
        **_WINDOWED,
        "head_dim": 12,
        "query_pre_attn_scalar": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
    },
}
FAMILIES = list(SETTINGS)


@cache
def get_tokenizer(adds_bos=False, size=VOCABULARY - 8):
    """Byte-level BPE that trims spaces from its offsets, as Pythia's does."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["</s>", "<s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    core.train_from_iterator(read_sentences("sample"), trainer)
    core.post_processor = processors.ByteLevel(trim_offsets=True)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 0)]
        )
    bos = {"bos_token": "<s>"} if adds_bos else {}
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **bos)


def create_model(family, seed=0, **settings):
    """Return a transformers model with large random weights and biases, which expose errors."""
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 160}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(
        family, **(common | ids | _SHAPE | SETTINGS.get(family, {}) | settings)
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
    return model.eval().requires_grad_(False)


def wrap_model(model, **options):
    return ia.HookedTransformer.from_pretrained(model, tokenizer=get_tokenizer(), **options)


def save_checkpoint(model, directory, size=VOCABULARY - 8):
    model.save_pretrained(directory)
    get_tokenizer(size=size).save_pretrained(directory)
    return str(directory)


def encode_text(text):
    return (0, *get_tokenizer().encode(text))


CHAT_TEMPLATE = (
    "</s>{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def wrap_with_chat_template(model):
    chat_tokenizer = copy.deepcopy(get_tokenizer())
    chat_tokenizer.chat_template = CHAT_TEMPLATE
    return ia.HookedTransformer.from_pretrained(model, tokenizer=chat_tokenizer)


def create_word_model():
    """Return a model and its wrapper whose token i is the word `wi`, so that ids round-trip."""
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")
    model = create_model("llama")
    return model, ia.HookedTransformer.from_pretrained(model, tokenizer=words)
