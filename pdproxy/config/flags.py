"""The command-line form of the settings."""

import argparse
import inspect
import typing
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from pdproxy.config import sources
from pdproxy.fleet.settings import ROLES
from pdproxy.settings import Settings

_TITLES = {
    "FleetSettings": "Pools: endpoints",
    "EngineSettings": "Pools: handshake",
    "FrontSettings": "Listeners",
    "RoutingSettings": "Pools: routing",
    "KubernetesSettings": "Pools: Kubernetes",
    **dict.fromkeys(("Settings", "RedisSettings"), "Several pools, replicas and KV events"),
    "FlowSettings": "Waits and retries",
    "TenantSettings": "Keys and tenants",
    "BillingSettings": "Billing",
    "ObserveSettings": "Logs and traces",
    "RegionSettings": "Regions",
    "StoredResponsesSettings": "Stored Responses",
    "MigrationSettings": "Moving from another router",
}
"""The heading for each class of settings, in the order in which a new user needs them."""


def groups() -> dict[str, list[str]]:
    """The names of the settings under each heading of `--help` and of the reference page."""
    found: dict[str, list[str]] = {title: [] for title in _TITLES.values()}
    for owner in reversed(Settings.__mro__):
        for name in inspect.get_annotations(owner):
            if name in Settings.model_fields:
                title = _TITLES.get(owner.__name__) or owner.__name__.removesuffix("Settings")
                found.setdefault(title, []).append(name)
    return {title: names for title, names in found.items() if names}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="Read the settings from this YAML file.")
    for title, names in groups().items():
        in_file = [name for name in names if name not in ROLES and not has_flag(Settings.model_fields[name])]
        note = f"Only a config file or a variable can set: {', '.join(in_file)}." if in_file else None
        group = parser.add_argument_group(title, note)
        for name in names:
            if name not in in_file:
                group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **_options(name))


def read_flags(arguments: argparse.Namespace) -> sources.Source:
    flags = {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
    if "prefill" in flags:
        flags["prefill"] = [" ".join(words) for words in flags["prefill"]]
    return sources.Source(flags, sources.config_file(arguments.config))


def has_flag(field: FieldInfo) -> bool:
    """A setting that holds other settings has no flag."""
    parts = sources.parts(field.annotation)
    return not any(typing.get_origin(part) is dict or sources.is_model(part) for part in parts)


def _options(name: str) -> dict[str, Any]:
    """How argparse reads and describes a setting's flag."""
    field = Settings.model_fields[name]
    origin = typing.get_origin(field.annotation)
    text = f"{field.description}{_default(field)}".replace("%", "%%").replace("`", "")
    if name == "prefill":
        text += " Repeat the flag for each one. An SGLang server's bootstrap port may follow its URL."
        return {"action": "append", "nargs": "+", "metavar": ("URL", "BOOTSTRAP_PORT"), "help": text}
    if name in ROLES:
        text += " Repeat the flag, or give several URLs."
        return {"action": "extend", "nargs": "+", "metavar": "URL", "help": text}
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if origin is list:
        return {"action": "extend", "nargs": "+", "metavar": "VALUE", "help": text}
    if origin is typing.Literal:
        return {"metavar": "|".join(typing.get_args(field.annotation)), "help": text}
    last_word = name.rpartition("_")[2].upper()
    return {"metavar": "SECONDS" if last_word in ("S", "TARGET") else last_word, "help": text}


def _default(field: FieldInfo) -> str:
    value = field.default
    if value in (None, [], ""):
        return ""
    if isinstance(value, bool):
        return f" It is {'on' if value else 'off'} by default."
    return f" The default is {value:.12g}." if isinstance(value, float) else f" The default is {value}."
