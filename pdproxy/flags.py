"""The command-line form of the settings."""

import argparse
import os
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from pdproxy import config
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
    parser.add_argument(
        "--decode",
        action="append",
        metavar="URL",
        default=argparse.SUPPRESS,
        help="A decode endpoint. Repeat it for each.",
    )
    for name, field in Settings.model_fields.items():
        if name not in ("prefill", "decode") and has_flag(field):
            _add_flag(parser, name, field)


def read_flags(arguments: argparse.Namespace) -> Settings:
    flags = {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
    if "prefill" in flags:
        flags["prefill"] = [" ".join(words) for words in flags["prefill"]]
    file = arguments.config or os.environ.get(config.CONFIG_VARIABLE)
    return config.load(flags, Path(file) if file else None)


def has_flag(field: FieldInfo) -> bool:
    """Nested settings have none."""
    return typing.get_origin(field.annotation) is not dict and not hasattr(field.annotation, "model_fields")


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
