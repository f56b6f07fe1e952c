"""Resolve a path or glob to the data files of one split, by the hub's repository conventions."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from interp_audit.data.readers.dispatch import READERS
from interp_audit.data.readers.streams import STDIN, get_format_suffix
from interp_audit.data.splits import find_split_keywords, select_declared_splits, select_split
from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error
from interp_audit.outputs.names import is_result

_TEXT_SUFFIXES = {".txt", ".text", ".raw", ".tokens"}
_HUB_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_NON_DATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|requirements)(-[\w.]+\.txt|-\w+|\.txt)?"
    r"|(dataset-)?metadata\.json|_success|thumbs\.db|makefile|~\$.*"
    r"|.*\.(md|rst|html|pdf|bib|cff|png|jpe?g|svg|py|ipynb|sh|ya?ml|toml|ini|log|lock|md5|sha256)",
    re.IGNORECASE,
)


def resolve_files(path: Path, split: str | None) -> tuple[list[Path], str | None]:
    """Return the files to read, which are none if nothing matches `path`, and their split.

    A `save_to_disk` directory of one `Dataset` counts as one file.
    """
    is_directory = os.path.isdir(path)  # noqa: PTH112
    if str(path) == STDIN or (os.path.exists(path) and not is_directory):  # noqa: PTH110
        if split == "test" and find_split_keywords(path.name) == {"train"}:
            select_split(["train"], split, str(path))  # raises `MissingSplitError`
        return [path], None
    # Unlike `Path.glob`, this excludes hidden files and follows symbolic links.
    matches = [path] if is_directory else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        return [], None
    files = sorted({file for match in matches for file in _list_data_files(match)})
    if not files:
        raise InputError(f"{path} contains no data files.")
    if is_directory and (files_by_split := _read_declared_splits(path, files)):
        names, selected_split = select_declared_splits(files_by_split, split, str(path))
        files = list(dict.fromkeys(file for name in names for file in files_by_split[name]))
    else:
        root = os.path.commonpath([match if match.is_dir() else match.parent for match in matches])
        files, selected_split = _select_by_split_keywords(files, Path(root), split)
    for file in set(files) - set(matches):  # a file that a glob matches may have any suffix
        _validate_suffix(file)
    return files, selected_split


def _list_data_files(path: Path) -> list[Path]:
    """List recursively, without hidden entries, documentation, scripts, metadata and results."""
    from datasets.data_files import FILES_TO_IGNORE

    if not path.is_dir():
        return [] if path.name in FILES_TO_IGNORE or _NON_DATA_NAME.fullmatch(path.name) else [path]
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [path]  # written by `save_to_disk`
    try:
        children = [child for child in path.iterdir() if not child.name.startswith((".", "__"))]
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error
    # A symbolic link to an ancestor would repeat every file.
    acyclic = (child for child in children if not path.resolve().is_relative_to(child.resolve()))
    return [file for child in acyclic if not is_result(child) for file in _list_data_files(child)]


def _validate_suffix(file: Path) -> None:
    """Raise unless `file` has the suffix of a text or table format, or a split keyword as one."""
    suffix = get_format_suffix(file)
    is_text = suffix in _TEXT_SUFFIXES or find_split_keywords(suffix or file.name)
    if not (is_text or suffix in READERS or file.is_dir()):
        raise InputError(
            f"{file} has an unknown format. Remove it, or pass the files to read as a glob, such "
            f"as '{file.parent / '*.jsonl'}'."
        )


def _select_by_split_keywords(
    files: list[Path], root: Path, requested: str | None
) -> tuple[list[Path], str | None]:
    """Return the files of one split, and that split, by the keywords in the paths below `root`."""
    keywords = {file: find_split_keywords(str(file.relative_to(root))) for file in files}
    shared = set.intersection(*keywords.values())  # as in eval/train.csv and eval/dev.csv
    splits = {file: names - shared if len(names) > 1 else names for file, names in keywords.items()}
    available = set.union(*splits.values())
    if requested == "all" or not available:
        return files, None
    if ambiguous := next((file for file in files if len(splits[file]) != 1), None):
        raise InputError(
            f"The split of {ambiguous} is ambiguous: {root} has files for "
            f"{' and '.join(sorted(available))}, and this path names "
            f"{'several splits' if splits[ambiguous] else 'no split'}. Rename it, or pass the "
            "files to read as a path or a glob."
        )
    selected_split = select_split(available, requested, str(root))
    return [file for file in files if selected_split in splits[file]], selected_split


def _read_declared_splits(directory: Path, files: Sequence[Path]) -> Mapping[str, list[Path]]:
    """Return the files of each split in dataset_dict.json, the card's `configs` or shard names."""
    manifest = directory / "dataset_dict.json"
    try:
        if manifest.is_file():
            names = json.loads(manifest.read_bytes())["splits"]
            patterns = {name: [glob.escape(name)] for name in names}
        else:
            patterns = _read_card_patterns(directory) or _infer_shard_patterns(directory, files)
    except InputError:
        raise
    except Exception as error:  # JSON, YAML and `datasets` have no common base class
        raise InputError(f"Invalid metadata in {directory}: {summarize_error(error)}") from error
    files_by_split: dict[str, list[Path]] = {split: [] for split in patterns}
    for split, split_patterns in patterns.items():
        for pattern in split_patterns:
            matches = [file for file in files if file.relative_to(directory).full_match(pattern)]
            if not matches:
                raise InputError(f"{directory} lacks {pattern!r}, a part of its {split} split.")
            files_by_split[split] += matches
    return files_by_split


def _infer_shard_patterns(directory: Path, files: Sequence[Path]) -> dict[str, list[str]]:
    """Return a pattern per split if all `files` are hub shards: data/SPLIT-00000-of-00002."""
    shards = [_HUB_SHARD.fullmatch(file.relative_to(directory).as_posix()) for file in files]
    return {shard[1]: [f"data/{shard[1]}-*"] for shard in shards if shard} if all(shards) else {}


def _read_card_patterns(directory: Path) -> dict[str, list[str]]:
    """Return the file patterns by split of the default config in README.md, if it has configs."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import metadata_load

    card = directory / "README.md"
    if not card.is_file() or not card.read_bytes().lstrip().startswith(b"---"):
        return {}
    if not (configs := MetadataConfigs.from_dataset_card_data(metadata_load(card) or {})):
        return {}
    if (name := configs.get_default_config_name()) is None:
        raise InputError(
            f"{directory} has several configs and no default: {', '.join(map(str, configs))}. "
            "Pass one config's subdirectory, or a glob of its files."
        )
    data_directory = Path(configs[name].get("data_dir", ""))
    return {
        split: [str(data_directory / pattern) for pattern in patterns]
        for split, patterns in sanitize_patterns(configs[name].get("data_files", {})).items()
    }
