"""The models and adapters that a pool serves, from its settings and its endpoints' lists. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

Models = dict[str, dict[str, Any]]
"""Entries of `/v1/models`, by id."""


def base_models(models: Models) -> Models:
    """Those that are not adapters."""
    return {name: model for name, model in models.items() if not model.get("parent")}


def served(configured: list[str], lists: Iterable[Models]) -> Models:
    listed = {name: model for each in lists for name, model in each.items()}
    if not configured:
        return listed
    made_up = {"object": "model", "created": 0, "owned_by": "pdproxy"}
    adapters = {name: model for name, model in listed.items() if model.get("parent") in configured}
    return {name: listed.get(name) or {"id": name, **made_up} for name in configured} | adapters


def lacking(by_endpoint: Mapping[str, Models]) -> dict[str, frozenset[str]]:
    """For each model that only some endpoints list, such as an adapter, the others."""
    informed = {endpoint: listed for endpoint, listed in by_endpoint.items() if listed}
    models = {name for listed in informed.values() for name in listed}
    others = {name: frozenset(each for each in informed if name not in informed[each]) for name in models}
    return {name: names for name, names in others.items() if names}
