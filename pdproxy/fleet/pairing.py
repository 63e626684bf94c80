"""Which endpoints can hand KV to each other, and which set of them takes a request. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.fleet.catalogue import base_models
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.routing.claims import Role

Traits = dict[str, list[str]]
"""For each trait, each endpoint's value. That is empty where it is not known."""
_OF_A_ROLLOUT = ("engine", "weights", "revision", "image")


@dataclass(slots=True)
class Pairing:
    """The usable endpoints of one group, one version and one KV layout."""

    name: str
    group: str
    is_changing: bool = False
    """Its group has several versions now."""
    prefills: set[str] = field(default_factory=set)
    decodes: set[str] = field(default_factory=set)

    def serves(self, split: bool, avoid: Collection[str] = ()) -> bool:
        prefills, decodes = self.prefills, self.decodes
        if avoid:
            prefills, decodes = prefills.difference(avoid), decodes.difference(avoid)
        return bool(decodes and (prefills or not split))


def pair(usable: Iterable[Endpoint], traits_of: Callable[[list[Endpoint]], Traits]) -> list[Pairing]:
    """Also sets each endpoint's `pairing`."""
    groups = defaultdict(list)
    for endpoint in usable:
        groups[endpoint.group].append(endpoint)
    pairings: dict[str, Pairing] = {}
    for group, members in groups.items():
        differences = _differences(traits_of(members))
        is_changing = not differences.keys().isdisjoint(_OF_A_ROLLOUT)
        for at, endpoint in enumerate(members):
            layout = [f"{trait}={values[at]}" for trait, values in differences.items()]
            endpoint.pairing = name = " ".join(filter(None, [group, *layout]))
            pairing = pairings.setdefault(name, Pairing(name, group, is_changing))
            (pairing.prefills if endpoint.role is Role.PREFILL else pairing.decodes).add(endpoint.name)
    return list(pairings.values())


def weights(members: list[Endpoint]) -> Traits:
    """What must match even where engines convert each other's KV."""
    return {"weights": [each.version.weights for each in members]}


def all_traits(members: list[Endpoint]) -> Traits:
    names = [sorted(base_models(each.models)) for each in members]
    one_model = any(names) and set.intersection(*map(set, filter(None, names)))
    layouts = sorted({trait for each in members for trait in each.facts.kv_layout})
    images = [{e.settings.image for e in members if e.role is role} for role in Role]
    # Roles that share no image are built apart, so their images say nothing about a rollout.
    by_image = bool(images[0] & images[1]) and not any(each.version.engine for each in members)
    return {
        "engine": [each.version.engine for each in members],
        **weights(members),
        "revision": [each.settings.revision for each in members],
        "image": [each.settings.image if by_image else "" for each in members],
        **{trait: [each.facts.kv_layout.get(trait, "") for each in members] for trait in layouts},
        "model": [each[0] if each and not one_model else "" for each in names],
    }


def _differences(traits: Traits) -> Traits:
    """Those in which they are known to differ. An endpoint that does not report one gets the usual value."""
    differences = {}
    for trait, values in traits.items():
        if len(known := Counter(sorted(filter(None, values)))) > 1:
            differences[trait] = [value or known.most_common(1)[0][0] for value in values]
    return differences


def choose(pairings: list[Pairing], weights: Mapping[str, float], session: str | None) -> Pairing:
    """By the groups' weights. Groups without weight get requests only when no other is left."""
    if weighted := {each.group: weight for each in pairings if (weight := weights.get(each.group))}:
        group = rank_by_hash(weighted, session)[0]
        pairings = [each for each in pairings if each.group == group]
    prefills, decodes = (
        sum(len(each.prefills) for each in pairings),
        sum(len(each.decodes) for each in pairings),
    )
    # Each can take as much as its scarcer role. Decodes without a prefill serve alone.
    shares = {
        each.name: min(len(each.decodes) / decodes, len(each.prefills) / prefills if each.prefills else 1.0)
        for each in pairings
    }
    name = rank_by_hash(shares, session, 1)[0]
    return next(each for each in pairings if each.name == name)
