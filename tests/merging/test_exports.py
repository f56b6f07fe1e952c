"""An export has its parent's files and settings, apart from what was changed."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import interp_audit as ia
from interp_audit.models.export.config_files import write_config_files
from tests.helpers.model_factory import CHAT_TEMPLATE, create_model, get_tokenizer, save_checkpoint
from tests.helpers.synthetic import SMALL_CALIBRATION, load_exported_model

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
LINEAR = {"rope_type": "linear", "factor": 8.0}


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def update_json(path, **settings):
    Path(path).write_text(json.dumps(read_json(path) | settings))


@pytest.fixture
def source():
    """A checkpoint with files that `save_pretrained` would rewrite or omit."""
    directory = Path(save_checkpoint(create_model("llama"), "source"))
    get_tokenizer().backend_tokenizer.model.save(str(directory))
    (directory / "tokenizer.model").write_bytes(b"\x00\xff")
    (directory / "special_tokens_map.json").write_text('{"eos_token":"</s>"}')
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    update_json(
        directory / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        extra_special_tokens={},
        name_or_path="owner/model",
    )
    update_json(directory / "generation_config.json", temperature=0.6, vendor_option=[1])
    update_json(directory / "config.json", do_sample=True, cache_dir=None, vendor={"a": "b/c"})
    return directory


def merge_in_memory(*models):
    return ia.merge(models, method="average")


EXPORTS = {
    "streamed": lambda path: ia.merge([path, path], method="slerp", out="out"),
    "calibrated": lambda path: ia.merge(
        [path, path], method="average+repair", out="out", **SMALL_CALIBRATION
    ),
    "aligned": lambda path: ia.align(path, path, method="permute", **SMALL_CALIBRATION).b.save(
        "out"
    ),
    "saved": lambda path: ia.HookedTransformer.from_pretrained(path).save("out"),
    "module": lambda path: merge_in_memory(load_exported_model(path), path).save("out"),
    "merge of a merge": lambda path: merge_in_memory(
        ia.HookedTransformer.from_lazy_checkpoint(merge_in_memory(path, path).to_lazy_checkpoint()),
        path,
    ).save("out"),
}


def assert_files_equal(names, directory, output_directory="out"):
    for name in names:
        assert Path(output_directory, name).read_bytes() == Path(directory, name).read_bytes(), name


@pytest.mark.parametrize("export", EXPORTS)
def test_unchanged_files_and_config_keys_pass_through(source, export):
    EXPORTS[export](source)
    assert_files_equal([*TOKENIZER_FILES, "generation_config.json"], source)
    added = {"torch_dtype": "float32", "rope_theta": 10000.0, "rope_scaling": None}
    assert read_json("out/config.json") == read_json(source, "config.json") | added


def test_save_keeps_source_files_after_its_directory_is_deleted(source):
    model = ia.HookedTransformer.from_pretrained(shutil.copytree(source, "copy"))
    shutil.rmtree("copy")
    model.save("out")
    assert_files_equal(TOKENIZER_FILES, source)


def test_merge_keeps_source_files_after_parent_is_deleted(source):
    merged = merge_in_memory(shutil.copytree(source, "copy"), source)
    shutil.rmtree("copy")
    merged.save("out")
    assert_files_equal(TOKENIZER_FILES, source)


def test_module_from_hub_cache_keeps_source_files(source, monkeypatch):
    repository = Path("hub/models--owner--model").resolve()
    commit = "0" * 40
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    tokenizer = AutoTokenizer.from_pretrained("owner/model")
    module = load_exported_model("owner/model")
    ia.HookedTransformer.from_pretrained(module, tokenizer=tokenizer).save("out")
    assert_files_equal([*TOKENIZER_FILES, "generation_config.json"], source)


def test_changed_chat_template_is_exported_and_vocabulary_files_are_kept(source):
    model = ia.HookedTransformer.from_pretrained(source)
    model.tokenizer.chat_template = "{{ messages[0].content }}!"
    model.tokenizer(["a", "b c"], truncation=True, max_length=1)  # this changes the backend's state
    model.save("out")
    assert AutoTokenizer.from_pretrained("out").chat_template == "{{ messages[0].content }}!"
    assert_files_equal(["tokenizer.json", "tokenizer.model", "special_tokens_map.json"], source)


def test_added_and_reassigned_tokens_are_exported(source):
    model = ia.HookedTransformer.from_pretrained(source)
    model.tokenizer.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<tool>"]})
    model.tokenizer.padding_side = "left"
    merge_in_memory(model, model).save("out")
    actual = AutoTokenizer.from_pretrained("out")
    assert actual.encode("<end><tool>") == [592, 593]
    assert (actual.eos_token, actual.padding_side) == ("<end>", "left")
    assert read_json("out/tokenizer_config.json")["additional_special_tokens"] == ["<tool>"]
    assert "extra_special_tokens" not in read_json("out/tokenizer_config.json")
    assert_files_equal(["tokenizer.model", "merges.txt", "chat_template.jinja"], source)


def test_tokenizer_argument_replaces_all_tokenizer_files(source):
    tokenizer = get_tokenizer(adds_bos=True, size=560)
    ia.HookedTransformer.from_pretrained(source, tokenizer=tokenizer).save("out")
    actual = AutoTokenizer.from_pretrained("out")
    assert (actual.get_vocab(), actual.chat_template) == (tokenizer.get_vocab(), None)
    assert Tokenizer.from_file("out/tokenizer.json").encode("the").ids == tokenizer.encode("the")
    assert not [name for name in TOKENIZER_FILES[2:] if Path("out", name).exists()]
    assert read_json("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_config_changed_in_memory_is_exported(source):
    module = load_exported_model(source)
    module.config.max_position_embeddings = 99
    module.generation_config.temperature = 0.3
    model = ia.HookedTransformer.from_pretrained(module)
    model.bridge.original_model.config.pad_token_id = 1
    model.save("out")
    config = read_json("out/config.json")
    assert (config["max_position_embeddings"], config["pad_token_id"]) == (99, 1)
    expected = read_json(source, "generation_config.json") | {"temperature": 0.3}
    assert read_json("out/generation_config.json") == expected


def test_local_paths_and_code_references_are_removed(source, tmp_path):
    local_paths = {
        "_name_or_path": "./runs/1",
        "base_model": str(tmp_path),
        "vocab_file": "/a/b.txt",
    }
    names = ["config.json", "generation_config.json", "tokenizer_config.json"]
    for name in names:
        update_json(source / name, nested=local_paths | {"auto_map": {"AutoConfig": "a.B"}, "k": 1})
    update_json(source / "config.json", auto_map={"AutoConfig": "a.B"})
    ia.merge([source, source], method="average", out="out")
    assert [read_json("out", name)["nested"] for name in names] == [{"k": 1}] * 3
    assert "auto_map" not in read_json("out/config.json")


@pytest.mark.parametrize(
    ("model_type", "legacy"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": None}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("gpt_neox", {"rotary_emb_base": 5e4, "rotary_pct": 0.5, "rope_scaling": LINEAR}),
        ("phi", {"rope_theta": 5e4, "partial_rotary_factor": 0.25}),
        ("olmo2", {"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 3e4, "rope_scaling": LINEAR}),
        ("gemma3", {"rope_theta": 2e6, "rope_local_base_freq": 3e4, "rope_scaling": LINEAR}),
    ],
)
def test_rotary_settings_are_written_in_current_and_legacy_format(model_type, legacy, tmp_path):
    settings = copy.deepcopy({"text_config": legacy} if model_type == "gemma3" else legacy)
    config = AutoConfig.for_model(model_type, dtype=torch.bfloat16, **settings)
    write_config_files(tmp_path, config, None, {})
    actual = read_json("config.json")
    assert actual["dtype"] == actual["torch_dtype"] == "bfloat16"
    actual = actual.get("text_config", actual)
    expected = config.get_text_config().rope_parameters
    assert {key: actual[key] for key in legacy} == legacy
    assert actual["rope_parameters"] == expected
    assert AutoConfig.from_pretrained(tmp_path).get_text_config().rope_parameters == expected


@pytest.mark.parametrize("model_type", ["gemma4_text", "mamba2"])
def test_configs_without_a_legacy_format_load_unchanged(model_type, tmp_path):
    config = AutoConfig.for_model(model_type, dtype=torch.float32)
    write_config_files(tmp_path, config, None, {})
    assert type(config).from_json_file("config.json").to_json_string() == config.to_json_string()


def test_rotary_settings_changed_in_memory_replace_those_of_the_source(source):
    update_json(source / "config.json", rope_scaling=LINEAR, rope_theta=1e4)
    module = load_exported_model(source)
    module.config.rope_parameters = {"rope_type": "default", "rope_theta": 5e5}
    module.model.rotary_emb = type(module.model.rotary_emb)(module.config)
    ia.HookedTransformer.from_pretrained(module).save("out")
    config = read_json("out/config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, None)


@pytest.mark.parametrize("method", ["average", "permute"])
def test_merge_stops_at_the_eos_tokens_of_all_parents(method):
    second = create_model("llama", 1, eos_token_id=9)
    second.generation_config.eos_token_id = [7, 8]
    parents = [save_checkpoint(create_model("llama"), "a"), save_checkpoint(second, "b")]
    update_json("b/tokenizer_config.json", eos_token="<s>")
    Path("a/generation_config.json").unlink()
    options = SMALL_CALIBRATION if method == "permute" else {}
    merged = ia.merge(parents, method=method, out="out", **options)
    assert GenerationConfig.from_pretrained("out").eos_token_id == [0, 7, 8, 9, 1]
    assert merged.end_ids == {0, 1, 7, 8, 9}


def test_union_maps_stop_tokens_to_their_new_ids():
    parents = [
        save_checkpoint(create_model("llama", 0), "m0", size=592),
        save_checkpoint(create_model("llama", 1), "m1", size=560),
    ]
    tokenizer = AutoTokenizer.from_pretrained("m1")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained("m1")
    update_json("m1/generation_config.json", eos_token_id=[0, 560])
    ia.merge(parents, method="union", out="out", **SMALL_CALIBRATION)
    stop_ids = GenerationConfig.from_pretrained("out").eos_token_id
    stop_tokens = AutoTokenizer.from_pretrained("out").convert_ids_to_tokens(stop_ids)
    assert stop_tokens == ["</s>", "<turn>"]
    assert read_json("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
