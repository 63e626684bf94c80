"""Which endpoints can hand KV to each other, and which set of them takes a request. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.routing.claims import Role


@dataclass(slots=True)
class Pairing:
    """The usable endpoints of one group and one KV layout."""

    name: str
    group: str
    prefills: set[str] = field(default_factory=set)
    decodes: set[str] = field(default_factory=set)

    def serves(self, split: bool, avoid: Collection[str] = ()) -> bool:
        prefills, decodes = self.prefills, self.decodes
        if avoid:
            prefills, decodes = prefills.difference(avoid), decodes.difference(avoid)
        return bool(decodes and (prefills or not split))


def pair(usable: Iterable[Endpoint], *, converts_kv: bool) -> list[Pairing]:
    """Also sets each endpoint's `pairing`."""
    groups = defaultdict(list)
    for endpoint in usable:
        groups[endpoint.group].append(endpoint)
    pairings: dict[str, Pairing] = {}
    for group, members in groups.items():
        differences = {} if converts_kv else _differences(members)
        for at, endpoint in enumerate(members):
            layout = [f"{trait}={values[at]}" for trait, values in differences.items()]
            endpoint.pairing = name = " ".join(filter(None, [group, *layout]))
            pairing = pairings.setdefault(name, Pairing(name, group))
            (pairing.prefills if endpoint.role is Role.PREFILL else pairing.decodes).add(endpoint.name)
    return list(pairings.values())


def _differences(members: list[Endpoint]) -> dict[str, list[str]]:
    """The traits in which they are known to differ. One that does not report a trait gets the usual value."""
    names = [sorted(name for name, model in e.models.items() if not model.get("parent")) for e in members]
    one_model = any(names) and set.intersection(*map(set, filter(None, names)))
    traits: dict[str, list[str | None]] = {
        trait: [each.facts.kv_layout.get(trait) for each in members]
        for trait in sorted({trait for each in members for trait in each.facts.kv_layout})
    }
    traits["model"] = [each[0] if each and not one_model else None for each in names]
    differences = {}
    for trait, values in traits.items():
        known = [value for value in values if value is not None]
        if len(set(known)) > 1:
            usual = max(sorted(set(known)), key=known.count)
            differences[trait] = [usual if value is None else value for value in values]
    return differences


def choose(pairings: list[Pairing], weights: Mapping[str, float], session: str | None) -> Pairing:
    """By the groups' weights. Groups without weight get requests only when no other is left."""
    weighted = {each.group: weight for each in pairings if (weight := weights.get(each.group))}
    group = rank_by_hash(weighted or {each.group: 1.0 for each in pairings}, session)[0]
    members = {each.name: each for each in pairings if each.group == group}
    return members[rank_by_hash({name: len(each.decodes) for name, each in members.items()}, session, 1)[0]]
