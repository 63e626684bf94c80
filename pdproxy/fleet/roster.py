"""Which of a pool's endpoints may get requests now, and with which partners. No I/O."""

from time import monotonic

import structlog

from pdproxy.engines.settings import make_handshake
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import LONG_AGO, Choice, State
from pdproxy.fleet.listener import PoolListener
from pdproxy.fleet.pairing import Pairing, all_traits, pair, weights
from pdproxy.fleet.settings import UNSPLIT, PoolSettings
from pdproxy.routing.claims import Role

log = structlog.get_logger()


class Roster:
    """All that a pool's own parts know of it. `Pool` keeps it up to date."""

    def __init__(self, name: str, settings: PoolSettings) -> None:
        self.name = name
        self.settings = settings
        self.handshake = make_handshake(settings)
        self.unsplit = settings.engine == UNSPLIT
        self.listener = PoolListener()
        self.endpoints: dict[str, Endpoint] = {}
        """By name."""
        self.usable: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.paused: list[Endpoint] = []
        self.pairings: list[Pairing] = []
        self.is_changing = False
        """A group has several versions."""
        self._all_failing: set[Role] = set()
        self._mismatched = False

    @property
    def problem(self) -> str | None:
        if self._all_failing:
            roles = "" if self.unsplit else " and ".join(sorted(self._all_failing)) + " "
            return f"every {roles}endpoint is failing; requests still try them"
        if all(self.usable.values()) and not any(each.serves(True) for each in self.pairings):
            has = [" or ".join(sorted({e.pairing or "no group" for e in self.usable[role]})) for role in Role]
            outcome = "decode serves alone" if self.can_fall_back else "no request can be served"
            return f"no pair matches, so {outcome}: prefill has {has[0]}, and decode has {has[1]}"
        return None

    @property
    def can_fall_back(self) -> bool:
        return self.unsplit or (self.handshake.serves_whole and self.settings.decode_fallback)

    @property
    def can_serve(self) -> bool:
        split = not (self.can_fall_back or self.settings.allowed_prefills)
        return not self._all_failing and any(pairing.serves(split) for pairing in self.pairings)

    @property
    def takes_requests(self) -> bool:
        """It can serve them, or hold them until a pause ends."""
        return self.can_serve or monotonic() < self.paused_until

    @property
    def paused_until(self) -> float:
        """Until when requests that no other endpoint can serve wait for a paused one."""
        return max(map(self.held_until, self.paused), default=LONG_AGO)

    def held_until(self, endpoint: Endpoint) -> float:
        """Until when requests may wait for a paused endpoint."""
        return (endpoint.server.versions.paused_since or LONG_AGO) + self.settings.pause_timeout_s

    def has_other_way(self, role: Role) -> bool:
        """Whether a request that leaves an endpoint of this role has somewhere to go."""
        return bool(self.usable[role]) or (role is Role.PREFILL and self.can_fall_back)

    def prefill_tokens_per_s(self, endpoint: Endpoint) -> float | None:
        """The speed that its settings give, or else the one that routing has measured for its role."""
        return endpoint.settings.tokens_per_s or self.listener.prefill_tokens_per_s(endpoint.role)

    def _find_usable(self) -> None:
        enabled: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        for endpoint in self.endpoints.values():
            endpoint.health.in_service = False
            if not (endpoint.draining or endpoint.awaits_version):
                enabled[endpoint.role].append(endpoint)
        self.paused = [e for e in self.endpoints.values() if e.health.overall.state is State.PAUSED]
        for role, endpoints in enabled.items():
            worst = Choice.SECOND if role is Role.PREFILL and self.can_fall_back else Choice.LAST
            usable = self.usable[role] = _best(endpoints, worst)
            proved = [e.health.overall.state is State.EJECTED and e.health.failed_probe for e in usable]
            (self._all_failing.add if proved and all(proved) else self._all_failing.discard)(role)
            for endpoint in usable:
                endpoint.health.in_service = True

    def _pair(self) -> None:
        usable = [*self.usable[Role.PREFILL], *self.usable[Role.DECODE]]
        traits = weights if self.settings.converts_kv else all_traits
        self.pairings = pair(usable, (lambda members: {}) if self.unsplit else traits)
        self.is_changing = any(each.is_changing for each in self.pairings)
        unpaired = [each.name for each in self.pairings if each.name != each.group and not each.serves(True)]
        if unpaired and not self._mismatched:
            fix = "give both roles the same version, weights and flags"
            log.warning("kv_mismatch", pool=self.name, without_partner=unpaired, fix=fix)
        self._mismatched = bool(unpaired)


def _best(endpoints: list[Endpoint], worst: Choice) -> list[Endpoint]:
    """The endpoints of a role that get requests: the best kind that there is."""
    best = min((each.health.rule.choice for each in endpoints), default=Choice.NEVER)
    return [each for each in endpoints if each.health.rule.choice is best] if best <= worst else []
