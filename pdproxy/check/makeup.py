"""Checks a pool as a whole: whether every role is there, and whether its servers can work together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from pdproxy.check.findings import Finding, fail, warn
from pdproxy.common.words import some
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool


def examine(pool: Pool, sound_urls: Collection[str]) -> Iterator[Finding]:
    usable = [
        each for endpoints in pool.usable.values() for each in endpoints if each.server.url in sound_urls
    ]
    if pool.discovery_problem:
        fix = "Check the DNS name or the Kubernetes settings, and that this user may list and watch pods."
        yield fail("discovery", f"{pool.discovery_problem.rstrip('.')}.", fix)
    yield from _missing_roles(pool)
    yield from _without_partner(pool)
    yield from _models(pool, usable)


def _missing_roles(pool: Pool) -> Iterator[Finding]:
    present = {endpoint.role_name for endpoint in pool.endpoints.values() if not endpoint.draining}
    if pool.settings.allowed_prefills:
        present.add("prefill")  # Each request names its own.
    for role in ["unsplit"] if pool.unsplit else ["prefill", "decode"]:
        if role in present:
            continue
        if pool.settings.start_empty:
            yield warn(role, "there is no endpoint yet.", "Add one through the admin API once pdproxy runs.")
        else:
            yield fail(
                role, "no endpoint was found.", "Check the selector or DNS name, and `drain` settings."
            )


def _without_partner(pool: Pool) -> Iterator[Finding]:
    if pool.unsplit or not all(pool.usable.values()):
        return  # What is missing has been reported already.
    for pairing in pool.pairings:
        if pairing.serves(True):
            continue
        role, other = ("prefill", "decode") if pairing.prefills else ("decode", "prefill")
        subject = f"{role} {some(sorted(pairing.prefills | pairing.decodes))}"
        if pairing.name == pairing.group:
            yield fail(
                subject, f"group {pairing.group!r} has no usable {other}.", f"Add a {other} to the group."
            )
        else:
            fix = (
                "Start both roles with the same model, page size and KV dtype. If only the names differ, or "
            )
            text = f"it has {pairing.name.removeprefix(pairing.group).strip()}, and no {other} endpoint does."
            yield fail(subject, text, fix + "the engines convert the KV, set converts_kv.")


def _models(pool: Pool, usable: list[Endpoint]) -> Iterator[Finding]:
    listed = {name for endpoint in usable for name in endpoint.models}
    for name in pool.settings.models:
        if listed and name not in listed:
            text = f"no endpoint lists {name}; they list {some(sorted(listed))}."
            yield fail("models", text, "Use the engines' name in `models`, and put other names in `aliases`.")
    for name in sorted(listed):
        cards = [(each.name, each.models[name]) for each in usable if name in each.models]
        if found := _differing((at, PurePosixPath(str(card.get("root") or "")).name) for at, card in cards):
            fix = "Make sure that these are the same weights: decode cannot tell that KV is another model's."
            yield warn(name, f"it is loaded from {found}.", fix)
        if found := _differing((at, card.get("max_model_len")) for at, card in cards):
            fix = "Start them with the same context length, or long prompts will fail on some."
            yield warn(name, f"its context length is {found}.", fix)


def _differing(values: Iterable[tuple[str, Any]]) -> str | None:
    """Each value and the servers that have it, unless all agree."""
    holders = defaultdict(list)
    for name, value in values:
        if value:
            holders[str(value)].append(name)
    if len(holders) < 2:
        return None
    return " but ".join(f"{value} on {some(names)}" for value, names in holders.items())
