"""Two toy languages with a tokenizer each, for merges across tokenizers."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from interp_audit.data.sources import read_sentences
from tests.helpers.reference_forward import compute_nll
from tests.helpers.synthetic import load_exported_model

ENGLISH = read_sentences("sample")
# The second language has letters that English lacks. Words of up to three characters are shared.
_CIPHER = str.maketrans("aeioustnr", "αειουσθνρ")
OTHER = [
    " ".join(word.translate(_CIPHER) if len(word) > 3 else word for word in sentence.split())
    for sentence in ENGLISH
]
TEXTS = {"english": ENGLISH, "other": OTHER}
CALIBRATION_OPTIONS = {"tokens": 4096, "context": 32}


@cache
def train_tokenizer(language, algorithm="unigram", lowercase=False):
    options = {"special_tokens": ["<unk>", "[CLS]", "[SEP]"], "show_progress": False}
    if algorithm == "unigram":
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=380, unk_token="<unk>", **options)
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, **options)
    backend.normalizer = normalizers.Lowercase() if lowercase else None
    backend.train_from_iterator(TEXTS[language], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="[CLS]", eos_token="[SEP]"
    )


def compute_nats_per_byte(directory, texts):
    """Score `texts` with plain transformers, and assert that they have no unknown token."""
    model = load_exported_model(directory).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    sequences = [
        (tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False))
        for text in texts
    ]
    assert not any(tokenizer.unk_token_id in ids for ids in sequences)
    return sum(compute_nll(model, ids) for ids in sequences) / len("".join(texts).encode())
