"""Reading the settings: flags beat variables, which beat the file. An error names its place and its fix."""

import difflib
import json
import os
import re
import typing
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from pdproxy.settings import Settings

PREFIX = "PDPROXY_"
CONFIG_VARIABLE = PREFIX + "CONFIG"
# Kubernetes sets these in every pod of a namespace that has a Service whose name starts with "pdproxy".
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)")
_REFERENCE = re.compile(r"\$\{(\w+)\}")


class ConfigError(Exception):
    pass


@dataclass(frozen=True)
class Source:
    """Where the settings come from, so that they can be read again."""

    flags: Mapping[str, Any]
    file: Path | None

    def load(self) -> Settings:
        return load(self.flags, self.file)


def load(flags: Mapping[str, Any], file: Path | None) -> Settings:
    from_file = _as_written(Settings, _read_file(file), file.parent) if file else {}
    from_environment = _as_written(Settings, _read_environment(), Path())
    try:
        return Settings(**from_file | from_environment | _as_written(Settings, dict(flags), Path()))
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        key, *rest = problem["loc"] or ("",)
        if key in flags:
            place = f"--{str(key).replace('_', '-')}: "
        elif key in from_environment:
            place = f"{PREFIX}{str(key).upper()}: "
        else:
            place = f"{file}: {'.'.join(map(str, (key, *rest)))}: " if key else ""
        raise ConfigError(place + _explain(problem)) from None


def _read_environment() -> dict[str, Any]:
    for name, value in os.environ.items():
        field = name.removeprefix(PREFIX).lower()
        ours = name.startswith(PREFIX) and not _SERVICE_LINK.search(name) and not value.startswith("tcp://")
        close = difflib.get_close_matches(field, Settings.model_fields, 1, 0.8) if ours else []
        if close and close[0] != field:
            raise ConfigError(f"{name}: no such setting. Did you mean {PREFIX}{close[0].upper()}?")
        if ours and not close and name != CONFIG_VARIABLE:
            raise ConfigError(
                f"{name}: no such setting. Unset it; `pdproxy serve --help` lists the settings."
            )
    found = EnvSettingsSource(Settings, env_ignore_empty=True)()
    return {
        key: _parse(value, PREFIX + key.upper()) if value.lstrip().startswith(("[", "{")) else value
        for key, value in found.items()
        if not value.startswith("tcp://")
    }


def _read_file(file: Path) -> dict[str, Any]:
    try:
        raw = file.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ConfigError(f"{file}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    document = _parse(text, str(file))
    if not isinstance(document, dict | None):
        raise ConfigError(f"{file}: expected lines such as `engine: vllm` at the top level")
    return {_setting_name(key): _expanded(value, file) for key, value in (document or {}).items()}


class _Loader(yaml.SafeLoader):
    """YAML drops all but the last of a repeated key, and with it, say, half of the endpoints."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen and name != "<<":
                raise yaml.MarkedYAMLError(
                    problem=f"`{name}` is set twice; keep one", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{place}:{line} {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{place}: this is not YAML text") from None


def _expanded(value: Any, file: Path) -> Any:
    """`${NAME}` stands for a variable, so that secrets can stay out of the file."""

    def look_up(reference: re.Match[str]) -> str:
        if reference[1] not in os.environ:
            raise ConfigError(f"{file}: it refers to the variable {reference[1]}, which is not set")
        return os.environ[reference[1]]

    if isinstance(value, dict):
        return {key: _expanded(item, file) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, file) for item in value]
    return _REFERENCE.sub(look_up, value) if isinstance(value, str) else value


def _setting_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _as_written(annotation: Any, value: Any, folder: Path) -> Any:
    """Forgive letter case and dashes in names and choices, and take an empty value as unset.

    A relative path starts at `folder`.
    """
    for part in parts(annotation):
        origin, arguments = typing.get_origin(part), typing.get_args(part)
        if origin is typing.Literal and isinstance(value, str):
            return next((each for each in arguments if _setting_name(each) == _setting_name(value)), value)
        if origin is list and isinstance(value, list | dict):
            items = value if isinstance(value, list) else [value]
            return [_as_written(arguments[0], item, folder) for item in items if item is not None]
        if origin is dict and isinstance(value, dict):
            return {str(key): _as_written(arguments[1], item, folder) for key, item in value.items()}
        if is_model(part) and isinstance(value, dict):
            kinds = {name: field.annotation for name, field in part.model_fields.items()}
            named = {_setting_name(key): item for key, item in value.items()}
            return {
                key: _as_written(kinds.get(key), item, folder)
                for key, item in named.items()
                if item is not None or key not in kinds
            }
        if part is Path and isinstance(value, str) and value.strip():
            return folder / os.path.expanduser(value.strip())
        if part in (str, SecretStr) and type(value) in (int, float, date):
            return str(value)
    return value


def parts(annotation: Any) -> Iterator[Any]:
    """An annotation, or the members of a union."""
    if typing.get_origin(annotation) in (list, dict, typing.Literal) or not typing.get_args(annotation):
        yield annotation
    else:
        for argument in typing.get_args(annotation):
            yield from parts(argument)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _explain(problem: ErrorDetails) -> str:
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        return message[0].lower() + message[1:] if message[1:2].islower() else message
    known = _fields_at(problem["loc"][:-1])
    close = difflib.get_close_matches(str(problem["loc"][-1]), known, 1)
    return "no such setting. " + (
        f"Did you mean `{close[0]}`?" if close else f"Those here are: {', '.join(known)}."
    )


def _fields_at(location: tuple[int | str, ...]) -> list[str]:
    annotation: Any = Settings
    for step in location:
        part = next(parts(annotation))
        annotation = part.model_fields[step].annotation if is_model(part) else typing.get_args(part)[-1]
    return [name for part in parts(annotation) if is_model(part) for name in part.model_fields]
