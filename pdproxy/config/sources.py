"""Reads the settings. Flags override environment variables, which override the file.

An error says where the bad value came from, and how to fix it.
"""

import difflib
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from pdproxy.common.text import file_text
from pdproxy.config import yaml_text
from pdproxy.front.settings import FrontSettings
from pdproxy.settings import Settings

PREFIX = "PDPROXY_"
_CONFIG_VARIABLE = PREFIX + "CONFIG"
# Kubernetes sets these in every pod of a namespace that has a Service whose name starts with "pdproxy".
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)")
_REFERENCE = re.compile(r"\$\{(\w+)\}")

T = typing.TypeVar("T")


class ConfigError(Exception):
    pass


@dataclass(frozen=True)
class Source:
    """Where the settings come from, so that they can be read again."""

    flags: Mapping[str, Any]
    file: Path | None

    def load(self) -> Settings:
        return load(self.flags, self.file)

    def bad_flags(self) -> list[str]:
        """What is wrong with each flag's own value, whatever the other settings are."""
        found: dict[str, str] = {}
        try:
            Settings(**_as_written(Settings, dict(self.flags), Path()))
        except ValidationError as error:
            for problem in error.errors(include_url=False, include_input=False):
                if problem["loc"]:
                    found.setdefault(str(problem["loc"][0]).replace("_", "-"), _explain(problem))
        return [f"--{flag}: {problem}" for flag, problem in found.items()]


def config_file(from_flag: Path | None) -> Path | None:
    file = from_flag or os.environ.get(_CONFIG_VARIABLE)
    return Path(file).expanduser() if file else None


def load(flags: Mapping[str, Any], file: Path | None) -> Settings:
    return _load(Settings, flags, file)


def load_admin(flags: Mapping[str, Any], file: Path | None) -> FrontSettings:
    """Only the admin listener's settings, for the commands that call it. The others are not checked."""

    def admin_only(**values: Any) -> FrontSettings:
        return FrontSettings(**{name: value for name, value in values.items() if name.startswith("admin_")})

    return _load(admin_only, flags, file)


def _load(build: Callable[..., T], flags: Mapping[str, Any], file: Path | None) -> T:
    from_file = _read_file(file) if file else {}
    from_environment = _as_written(Settings, _read_environment(), Path())
    try:
        return build(**from_file | from_environment | _as_written(Settings, dict(flags), Path()))
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        key, *rest = problem["loc"] or ("",)
        if key in flags:
            place = f"--{str(key).replace('_', '-')}: "
        elif key in from_environment:
            place = f"{PREFIX}{str(key).upper()}: "
        else:
            place = f"{file}: {'.'.join(map(_shown, (key, *rest)))}: " if key else ""
        raise ConfigError(place + _explain(problem)) from None


def _read_environment() -> dict[str, Any]:
    for name, value in os.environ.items():
        field = name.removeprefix(PREFIX).lower()
        ours = name.startswith(PREFIX) and not _SERVICE_LINK.search(name) and not value.startswith("tcp://")
        close = difflib.get_close_matches(field, Settings.model_fields, 1, 0.8) if ours else []
        if close and close[0] != field:
            raise ConfigError(f"{name}: no such setting. Did you mean {PREFIX}{close[0].upper()}?")
        if ours and not close and name != _CONFIG_VARIABLE:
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
        document = yaml_text.parse(file_text(file.read_bytes()))
        if not isinstance(document, dict | None):
            raise ValueError("expected lines such as `engine: vllm` at the top level")
        return dict(_as_written(Settings, _expanded(document or {}), file.parent))
    except OSError as error:
        raise ConfigError(f"{file}: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def _parse(text: str, variable: str) -> Any:
    try:
        return yaml_text.parse(text)
    except ValueError as error:
        raise ConfigError(f"{variable}: {error}") from None


def _expanded(value: Any) -> Any:
    """`${NAME}` stands for a variable, so that secrets can stay out of the file."""

    def look_up(reference: re.Match[str]) -> str:
        if reference[1] not in os.environ:
            raise ValueError(f"it refers to the variable {reference[1]}, which is not set")
        return os.environ[reference[1]]

    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return _REFERENCE.sub(look_up, value) if type(value) is str else value


def _shown(step: int | str) -> str:
    """Where a space is missing after the colon, a setting's name runs on into its value."""
    return str(step).partition(":")[0]


def _setting_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _as_written(annotation: Any, value: Any, folder: Path) -> Any:
    """Ignore letter case and dashes in names and choices, and take an empty value as unset.

    A relative path starts at `folder`.
    """
    for part in parts(annotation):
        origin, arguments = typing.get_origin(part), typing.get_args(part)
        if origin is typing.Literal and isinstance(value, str):
            return next((each for each in arguments if _setting_name(each) == _setting_name(value)), value)
        if origin is list and isinstance(value, list | dict | yaml_text.Bare):
            items = value if isinstance(value, list) else [value]
            return [_as_written(arguments[0], item, folder) for item in items if item is not None]
        if origin is dict and isinstance(value, dict):
            return {str(key): _as_written(arguments[1], item, folder) for key, item in value.items()}
        if is_model(part) and isinstance(value, dict):
            kinds = {name: field.annotation for name, field in part.model_fields.items()}
            named = by_setting_name(value)
            return {
                key: _as_written(kinds.get(key), item, folder)
                for key, item in named.items()
                if item is not None or key not in kinds
            }
        if part is Path and isinstance(value, str) and value.strip():
            return folder / os.path.expanduser(value.strip())
        if part in (str, SecretStr, int) and isinstance(value, str):
            return str(value).strip()
    return yaml_text.typed(value)


def by_setting_name(mapping: dict[Any, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in mapping.items():
        if (name := _setting_name(key)) in named:
            raise ValueError(f"`{name}` is set twice; keep one")
        named[name] = value
    return named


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
    name = _shown(problem["loc"][-1])
    if name in Settings.model_fields and problem["loc"][0] == "pools" and len(problem["loc"]) == 3:
        return "it belongs at the top level, outside `pools`"
    close = difflib.get_close_matches(name, known, 1)
    return "no such setting. " + (
        f"Did you mean `{close[0]}`?" if close else f"Those here are: {', '.join(known)}."
    )


def _fields_at(location: tuple[int | str, ...]) -> list[str]:
    annotation: Any = Settings
    for step in location:
        part = next(parts(annotation))
        annotation = part.model_fields[step].annotation if is_model(part) else typing.get_args(part)[-1]
    return [name for part in parts(annotation) if is_model(part) for name in part.model_fields]
