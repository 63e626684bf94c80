"""Writes the tables of docs/configuration.md from the settings' classes. `make docs` runs it."""

import typing
from pathlib import Path

from pydantic import BaseModel

from pdproxy.config import flags, sources
from pdproxy.fleet.settings import ROLES
from pdproxy.settings import Settings

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARK = "<!-- `make docs` writes everything below from the settings' classes. -->\n"
HEAD = "| Setting | Default | Meaning |\n|---|---|---|\n"


def page():
    sections = []
    for title, names in flags.groups().items():
        rows = "".join(_row(name, Settings.model_fields[name], top=True) for name in names)
        sections.append(f"\n## {title}\n\n{HEAD}{rows}")
    for model, places in _nested(Settings, "", {}).items():
        rows = "".join(_row(name, field) for name, field in model.model_fields.items())
        sections.append(f"\n## Inside {', '.join(f'`{place}`' for place in places)}\n\n{HEAD}{rows}")
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(sections)


def _nested(model, prefix, found):
    for name, field in model.model_fields.items():
        for inner, suffix in _models(field.annotation):
            if not issubclass(Settings, inner):
                found.setdefault(inner, []).append(prefix + name + suffix)
                _nested(inner, f"{prefix}{name}{suffix}.", found)
    return found


def _models(annotation):
    for part in sources.parts(annotation):
        if sources.is_model(part):
            yield part, ""
        elif (origin := typing.get_origin(part)) in (list, dict):
            for inner, suffix in _models(typing.get_args(part)[-1]):
                yield inner, (".NAME" if origin is dict else "") + suffix


def _row(name, field, top=False):
    meaning = field.description or ""
    if typing.get_origin(field.annotation) is typing.Literal:
        meaning += f" One of {', '.join(f'`{each}`' for each in typing.get_args(field.annotation))}."
    if top and not (flags.has_flag(field) or name in ROLES):
        meaning += " No flag."
    return f"| `{name}` | {_default(field)} | {meaning.replace('|', '&#124;')} |\n"


def _default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or isinstance(value, BaseModel):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value:.12g}`" if isinstance(value, float) else f"`{value}`"


if __name__ == "__main__":
    PAGE.write_text(page())
