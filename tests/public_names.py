"""Lists the names that other programs rely on. At a release, write them to the snapshot:

python -m tests.public_names > tests/public_names.json
"""

import importlib
import inspect
import json
import pkgutil
import re
from enum import Enum
from pathlib import Path

from pydantic import BaseModel

import pdproxy
import pdsim
from pdproxy.engines import HANDSHAKES

HANDED_TO_A_HANDSHAKE = {
    "pdproxy.settings": ["Settings"],
    "pdproxy.apis": ["Api"],
    "pdproxy.apis.body": ["Body", "REMOVE"],
    "pdproxy.apis.errors": ["Refusal"],
    "pdproxy.engines": ["HANDSHAKES"],
}
OURS = ("pdproxy", "pdsim")


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith(OURS)


def offered():
    """Each public name, as `module:name`."""
    names = {f"{module}:{name}" for module, listed in HANDED_TO_A_HANDSHAKE.items() for name in listed}
    names |= {f"{kind.__module__}:{kind.__name__}" for kind in HANDSHAKES.values()}
    base = importlib.import_module("pdproxy.engines.base")
    names |= {
        f"{base.__name__}:{name}"
        for name, value in vars(base).items()
        if not name.startswith("_") and (is_ours(value) or (name.isupper() and not inspect.isclass(value)))
    }
    for package in (pdproxy, pdsim):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.endswith("__main__"):
                listed = getattr(importlib.import_module(found.name), "__all__", ())
                names |= {f"{found.name}:{name}" for name in listed}
    return sorted(names)


def look_up(public_name):
    module, name = public_name.split(":")
    return getattr(importlib.import_module(module), name)


def parameters(function):
    """As they are written: `*name` is passed by keyword only, and `name=` may be left out."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in listed
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def members(value):
    """The parameters of a call to `value` under "()", and a class's own attributes and methods."""
    if not inspect.isclass(value):
        return {"()": parameters(value)} if inspect.isfunction(value) else {}
    found = {} if issubclass(value, BaseModel | Enum) else {"()": parameters(value)}
    for kind in filter(is_ours, value.__mro__):
        for name in (*vars(kind), *inspect.get_annotations(kind)):
            if not name.startswith("_"):
                member = getattr(value, name, None)
                found[name] = parameters(member) if inspect.isroutine(member) else []
    return found


def setting_paths(schema, definitions, path=""):
    """Every setting, nested ones included, as `pools.*.engine`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, child in schema.get("properties", {}).items():
        yield path + name
        yield from setting_paths(child, definitions, f"{path}{name}.")
    for child in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from setting_paths(child, definitions, f"{path}*.")
    for child in schema.get("anyOf", ()):
        yield from setting_paths(child, definitions, path)


def settings():
    schema = look_up("pdproxy.settings:Settings").model_json_schema()
    return sorted(set(setting_paths(schema, schema["$defs"])))


def source():
    files = Path(pdproxy.__file__).parent.rglob("*.py")
    return "\n".join(file.read_text() for file in files)


def words_on_the_wire():
    """Log events, error codes and routes, as the source spells them."""
    patterns = {
        "log_events": r'log\.(?:debug|info|warning|error|exception)\(\s*"([^"]+)"',
        "error_codes": r'(?:Refusal|busy)\(\s*\d+,\s*"(\w+)"',
        "routes": r'"(/(?:v1|admin)/[\w/{}]+|/health|/ready|/metrics|/generate|/(?:de)?tokenize)"',
    }
    text = source()
    return {kind: sorted(set(re.findall(pattern, text))) for kind, pattern in patterns.items()}


if __name__ == "__main__":
    python = {name: members(look_up(name)) for name in offered()}
    parts = {"settings": settings(), "engines": sorted(HANDSHAKES), **words_on_the_wire()}
    rows = [f"  {json.dumps(name)}: {json.dumps(found, sort_keys=True)}" for name, found in python.items()]
    lists = [f' "{kind}": {json.dumps(names)}' for kind, names in parts.items()]
    print('{\n "python": {\n' + ",\n".join(rows) + "\n },\n" + ",\n".join(lists) + "\n}")
