"""The models and adapters that a pool serves, from its settings and its endpoints' lists. No I/O."""

from collections.abc import Collection
from typing import Any

from pdproxy.fleet.endpoint import Endpoint

Models = dict[str, dict[str, Any]]
"""Entries of `/v1/models`, by id."""


def served(configured: list[str], endpoints: Collection[Endpoint]) -> Models:
    listed = {name: model for endpoint in endpoints for name, model in endpoint.models.items()}
    if not configured:
        return listed
    made_up = {"object": "model", "created": 0, "owned_by": "pdproxy"}
    adapters = {name: model for name, model in listed.items() if model.get("parent") in configured}
    return {name: listed.get(name) or {"id": name, **made_up} for name in configured} | adapters


def lacking(endpoints: Collection[Endpoint]) -> dict[str, frozenset[str]]:
    """For each model that only some endpoints list, such as an adapter, the others."""
    informed = [endpoint for endpoint in endpoints if endpoint.models]
    models = {name for endpoint in informed for name in endpoint.models}
    others = {name: frozenset(each.name for each in informed if name not in each.models) for name in models}
    return {name: names for name, names in others.items() if names}
