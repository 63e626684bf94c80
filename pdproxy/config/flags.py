"""The command-line form of the settings."""

import argparse
import os
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from pdproxy.config import sources
from pdproxy.fleet.settings import ROLES
from pdproxy.settings import Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings.")
    parser.add_argument(
        "--prefill",
        nargs="+",
        action="append",
        metavar=("URL", "BOOTSTRAP_PORT"),
        default=argparse.SUPPRESS,
        help="A prefill endpoint. Repeat it for each.",
    )
    for role in ("decode", "unsplit"):
        parser.add_argument(
            f"--{role}",
            action="extend",
            nargs="+",
            metavar="URL",
            default=argparse.SUPPRESS,
            help=f"{Settings.model_fields[role].description} Repeat it, or give several URLs.",
        )
    for name, field in Settings.model_fields.items():
        if name not in ROLES and has_flag(field):
            _add_flag(parser, name, field)


def read_flags(arguments: argparse.Namespace) -> sources.Source:
    flags = {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
    if "prefill" in flags:
        flags["prefill"] = [" ".join(words) for words in flags["prefill"]]
    file = arguments.config or os.environ.get(sources.CONFIG_VARIABLE)
    return sources.Source(flags, Path(file).expanduser() if file else None)


def has_flag(field: FieldInfo) -> bool:
    """Nested settings have none."""
    parts = sources.parts(field.annotation)
    return not any(typing.get_origin(part) is dict or sources.is_model(part) for part in parts)


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    flag, origin = "--" + name.replace("_", "-"), typing.get_origin(field.annotation)
    default = "" if field.default in (None, []) else f" Default: {field.default}."
    text = f"{field.description}{default}".replace("%", "%%").replace("`", "")
    if field.annotation is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=text)
    elif origin is list:
        parser.add_argument(
            flag, action="extend", nargs="+", metavar="VALUE", default=argparse.SUPPRESS, help=text
        )
    else:
        metavar = (
            "|".join(typing.get_args(field.annotation))
            if origin is typing.Literal
            else name.split("_")[-1].upper()
        )
        parser.add_argument(
            flag,
            metavar={"S": "SECONDS", "TARGET": "SECONDS"}.get(metavar, metavar),
            default=argparse.SUPPRESS,
            help=text,
        )
