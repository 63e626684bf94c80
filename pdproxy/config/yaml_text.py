"""YAML as editors save it and people paste it. No error quotes the text, which may hold a key."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

_TYPOGRAPHIC = str.maketrans(
    {"\u00a0": " ", "\u202f": " ", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
    | dict.fromkeys("\u200b\ufeff\x1a", "")
)
_TRAILING_SPACE = re.compile(r"[ \t]+(?=\r?$)", re.MULTILINE)
_QUOTED_TEXT = re.compile(r" ?'(?!<)[^' ]{3,}'")


class Bare(str):
    """A value that YAML takes for a number, a date or a boolean, with its spelling: `1.10`, `0123`, `no`."""

    value: Any


def typed(value: Any) -> Any:
    """With every `Bare` as YAML reads it."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return value.value if isinstance(value, Bare) else value


def parse(text: str) -> Any:
    """Raises a ValueError that says where the fault is."""
    text = _TRAILING_SPACE.sub("", text.translate(_TYPOGRAPHIC))
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise ValueError(line + _QUOTED_TEXT.sub("", str(error.problem)) + hint) from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("this is not YAML text") from None
    if len(documents) > 1:
        raise ValueError("it holds several documents; remove the `---` between them")
    return documents[0] if documents else None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Built depth first, a value that contains itself is refused."""
        return self.construct_object(node, deep=True)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """YAML drops all but the last of a repeated key, and with it, say, half of the endpoints."""
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen and name != "<<":
                problem = f"`{name}` is set twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def _bare(loader: _Loader, node: yaml.ScalarNode) -> Bare:
    bare = Bare(node.value)
    bare.value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return bare


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _bare)
