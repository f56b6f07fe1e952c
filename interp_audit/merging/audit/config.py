"""The configuration of a group of models, and the TOML file that defines named groups."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from interp_audit.data.selection import Sources, to_source_list
from interp_audit.data.sources import Source, SourceList, is_dataset_name
from interp_audit.errors import InputError
from interp_audit.files import StrPath, read_bounded_bytes
from interp_audit.formatting import summarize_error
from interp_audit.hooks.model_loader import ModelInput

NO_MINIMAL_PAIRS = "none"  # the `minimal_pairs` source of a language that has none
_MAX_FILE_BYTES = 2**20

# A description completes the error message "KEY must be ...".
_NonBlank = Annotated[str, Field(pattern=r"\S")]
_String = Annotated[_NonBlank | None, Field(description="a string")]
_StringList = Annotated[
    list[_NonBlank] | None,
    Field(min_length=1, description="a string or a non-empty list of strings"),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


@dataclass(frozen=True)
class GroupConfig:
    """The unresolved arguments of one group of models. None means that a field is not set."""

    models: list[ModelInput] = field(default_factory=list)
    methods: str | Iterable[str] | None = None
    data: Sources | None = None
    minimal_pairs: Sources | None = None
    calibration: Sources | None = None
    base: ModelInput | None = None
    joint: ModelInput | None = None
    context: int | None = None
    varies: str | None = None  # in a control group, what differs between its models

    def with_defaults(self, defaults: GroupConfig) -> GroupConfig:
        """Return a copy whose unset fields have the values of `defaults`."""
        overrides = {name: value for name, value in vars(self).items() if value is not None}
        overrides["models"] = self.models or defaults.models
        return replace(defaults, **overrides)

    def list_models(self) -> list[ModelInput]:
        """Return the parents, followed by the base model and the joint model if they are set."""
        return [model for model in (*self.models, self.base, self.joint) if model is not None]

    def list_sources(self) -> list[Source]:
        """Return the sources of evaluation text, minimal pairs and calibration text."""
        arguments = (self.data, self.minimal_pairs, self.calibration)
        return [source for argument in arguments for source in to_source_list(argument)]


class _GroupTable(BaseModel):
    """A `[groups.NAME]` table. The field names are the documented keys."""

    model_config = ConfigDict(extra="forbid", strict=True)

    models: _StringList = None
    methods: _StringList = None
    data: _StringList = None
    minimal_pairs: _StringList = None
    calibration: _StringList = None
    base: _String = None
    joint: _String = None
    context: Annotated[int | None, Field(description="an integer")] = None
    varies: _String = None

    def to_config(self, root: Path) -> GroupConfig:
        """Return the group's configuration, with paths resolved against `root`."""
        return GroupConfig(
            models=[_resolve_model_path(model, root) for model in self.models or []],
            methods=self.methods,
            data=_resolve_source_paths(self.data, root),
            minimal_pairs=_resolve_source_paths(self.minimal_pairs, root),
            calibration=_resolve_source_paths(self.calibration, root),
            base=_resolve_model_path(self.base, root) if self.base else None,
            joint=_resolve_model_path(self.joint, root) if self.joint else None,
            context=self.context,
            varies=self.varies,
        )


class _TopLevelTable(_GroupTable):
    """The top level of the file, whose group keys are the defaults of every group."""

    root: Annotated[str, BeforeValidator(str)] = ""
    groups: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]


def read_groups(file: StrPath) -> dict[str, GroupConfig]:
    """Return the groups in `file` by name. Paths are relative to its directory, or its `root`."""
    path = Path(file).expanduser()
    top_level = _validate_table(_TopLevelTable, _read_toml(path), str(path))
    root = path.parent / Path(top_level.root).expanduser()
    defaults = top_level.to_config(root)
    configs = {}
    for name, table in top_level.groups.items():
        group_table = _validate_table(_GroupTable, table, f"Group {name} in {path}")
        configs[name] = group_table.to_config(root).with_defaults(defaults)
    for name, config in configs.items():
        if len(config.models) < 2:
            raise InputError(f"Group {name} in {file} needs two or more models.")
    return configs


def is_no_minimal_pairs(source: object) -> bool:
    """Return whether `source` is the keyword "none", in any letter case."""
    return isinstance(source, str) and source.lower() == NO_MINIMAL_PAIRS


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        content = read_bounded_bytes(path, _MAX_FILE_BYTES)
        if content is None:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not in UTF-8, which TOML requires. Convert it.") from error
    except RecursionError as error:
        raise InputError(f"Could not read the groups in {path}: it is nested too deeply") from error
    except (OSError, ValueError) as error:
        cause = summarize_error(error)
        raise InputError(f"Could not read the groups in {path}: {cause}") from error


def _validate_table[T: _GroupTable](schema: type[T], table: Mapping[str, Any], location: str) -> T:
    """Validate `table` against `schema`. Keys ignore letter case, and `-` equals `_`."""
    normalized = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise InputError(f"{location} has a key twice, in two spellings. Remove one.")
    try:
        return schema.model_validate(normalized)
    except ValidationError as error:
        raise InputError(_describe_table_error(error, schema, location)) from error


def _describe_table_error(error: ValidationError, schema: type[_GroupTable], location: str) -> str:
    """Return a message that names the first invalid key, and how to correct it."""
    error_types = {str(details["loc"][0]): details["type"] for details in error.errors()}
    if schema is _TopLevelTable and "groups" in error_types:
        return f'{location} has no groups. Write [groups.NAME], and then models = ["A", "B"].'
    key, error_type = next(iter(error_types.items()))
    if error_type == "extra_forbidden":
        valid_keys = list(schema.model_fields)
        matches = get_close_matches(key, valid_keys, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        return f"{location} has the unknown key {key!r}. Valid keys: {', '.join(valid_keys)}.{hint}"
    if error_type == "string_pattern_mismatch":
        return f"{location}: {key} is empty. Set a value, or remove the key."
    return f"{location}: {key} must be {schema.model_fields[key].description}."


def _resolve_model_path(model: str, root: Path) -> str:
    """Return `model` as a path under `root`, if that exists or `model` cannot be a hub id."""
    path = root / Path(model).expanduser()
    is_path = path.exists() or model.startswith(".") or model.count("/") > 1
    return str(path) if is_path else model


def _resolve_source_paths(sources: list[str] | None, root: Path) -> SourceList | None:
    """Return `sources` as paths under `root`, except for dataset names and "none"."""
    if sources is None:
        return None
    return SourceList(
        source
        if is_dataset_name(source) or is_no_minimal_pairs(source)
        else str(root / Path(source).expanduser())
        for source in sources
    )
