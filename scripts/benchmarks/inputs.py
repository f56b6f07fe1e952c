"""The datasets and models of the cases. Generated inputs are cached in a scratch directory."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.peers import PeerModel
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.loading import load_config, load_tokenizer
from interp_audit.models.resolution import resolve_checkpoint
from interp_audit.models.tokenizer import Tokenizer

# Relative to --data.
_DATASET_PATHS = {
    "wikitext": "wikitext/wiki.valid.raw",
    "flores:eng_Latn": "flores200/devtest/eng_Latn.devtest",
    "blimp": "blimp",
    "gsm8k": "gsm8k",
    "mbpp": "mbpp",
}
# These get random weights, so that no large or gated model is downloaded.
RANDOM_LLAMA = "Llama-3.2-3B's shape"
RANDOM_PYTHIA = "Pythia-410m's shape"
RANDOM_MODEL_CONFIGS = {
    RANDOM_LLAMA: {
        "model_type": "llama",
        "num_hidden_layers": 28,
        "hidden_size": 3072,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "intermediate_size": 8192,
        "vocab_size": 128_256,
        "tie_word_embeddings": True,
    },
    RANDOM_PYTHIA: {
        "model_type": "gpt_neox",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "vocab_size": 50_304,
    },
}


@dataclass(frozen=True)
class Inputs:
    scratch_directory: Path
    data_directory: Path | None  # None selects the hub's datasets
    seed_template: str | None  # a model name with {} for the training seed
    tokenizer_model: str  # whose tokenizer the random-weight models use

    def get_data_source(self, name: str) -> str:
        """Return the path of dataset `name` under `data_directory`, or without one `name`."""
        if self.data_directory is None:
            return name
        return str((self.data_directory / _DATASET_PATHS[name]).resolve())

    def get_seed_model(self, seed: int) -> str:
        """Return the name of the model that was trained with `seed`."""
        return (self.seed_template or "pythia-14m-seed{}").format(seed)

    def get_output_options(self, name: str) -> dict[str, Any]:
        """Return the options that make a command overwrite `name` in the scratch directory."""
        return {"out": self.scratch_directory / name, "force": True}

    def create_cached(self, name: str, create: Callable[[Path], object]) -> str:
        """Return the path of `name` in the scratch directory; call `create(path)` if it is new."""
        path = self.scratch_directory / name
        if not path.exists():
            self.scratch_directory.mkdir(exist_ok=True)
            create(path)
        return str(path)

    def write_rows(self, name: str, rows: Iterable[Any]) -> str:
        """Write the dataclass instances `rows` to a cached JSON file, and return its path."""

        def write_json(path: Path) -> None:
            path.write_text(json.dumps([asdict(row) for row in rows]))

        return self.create_cached(f"{name}.json", write_json)

    def fetch_checkpoint(self, model: str, seed: int = 0) -> str:
        """Download `model`, or generate its random weights from `seed`. Return the directory."""
        if model not in RANDOM_MODEL_CONFIGS:
            checkpoint = resolve_checkpoint(model)
            checkpoint.fetch_weights()
            return str(checkpoint.directory)
        settings = RANDOM_MODEL_CONFIGS[model]

        def save_random_model(directory: Path) -> None:
            torch.manual_seed(seed)
            with DeviceConfig.from_options().devices[0]:
                config = AutoConfig.for_model(**settings)
                random_model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            random_model.save_pretrained(directory)
            tokenizer_directory = resolve_checkpoint(self.tokenizer_model).directory
            load_tokenizer(tokenizer_directory, model).save_pretrained(directory)
            del random_model
            torch.cuda.empty_cache()

        return self.create_cached(f"{settings['model_type']}-{seed}", save_random_model)

    def prepare_model(self, model: str) -> tuple[dict[str, Any], PeerModel, Tokenizer]:
        """Return the API options that load `model`, the peer's model, and the tokenizer."""
        directory = self.fetch_checkpoint(model)
        dtype = "bfloat16" if model == RANDOM_LLAMA else "float32"
        config = load_config(resolve_checkpoint(directory))
        tokenizer = Tokenizer(
            backend=load_tokenizer(Path(directory), model),
            model_name=model,
            context_length=config.max_position_embeddings,
            embedding_count=config.vocab_size,
        )
        options = {"model": directory if model in RANDOM_MODEL_CONFIGS else model, "dtype": dtype}
        return options, PeerModel(directory, dtype), tokenizer
