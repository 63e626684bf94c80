"""What follows when a server comes up, goes down, restarts, pauses, or turns out to run another version."""

from collections.abc import Callable

import structlog

from pdproxy.fleet.caches import Caches
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.health import State
from pdproxy.fleet.health_check import Checked
from pdproxy.fleet.monitor import Monitor
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.unlike import UnlikePairs
from pdproxy.fleet.versions import Version

log = structlog.get_logger()


class Reactions:
    def __init__(
        self,
        roster: Roster,
        monitor: Monitor,
        caches: Caches,
        unlike_pairs: UnlikePairs,
        refresh: Callable[[], None],
    ) -> None:
        self._roster = roster
        self._monitor = monitor
        self._caches = caches
        self._unlike_pairs = unlike_pairs
        self._refresh = refresh

    def checked(self, checked: Checked) -> None:
        server, state = checked.server, checked.server.health.state
        where = {"pool": self._roster.name, "endpoint": server.url}
        if checked.restarted:
            log.info("endpoint_restarted", **where)
            self._unlike_pairs.forget(server)
            for endpoint in server.endpoints.values():
                self._roster.listener.endpoint_restarted(endpoint.name)
        if checked.changed_state:
            say = log.info if state is State.UP else log.warning
            say(f"endpoint_{state}", **where, problem=server.health.problem)
        if checked.restarted or (checked.changed_state and state is State.UP):
            self._monitor.came_up(server)
        # A silent server is still the last resort, so what it was sent meanwhile is in doubt too.
        has_woken = checked.was_silent and state is State.UP and not checked.restarted
        if has_woken or (checked.changed_state and state is State.SILENT):
            self._caches.was_silent(server)
        if checked.was_read and state is State.UP:
            self._caches.look_at(server)

    def version_or_pause_changed(self, server: Server, before: Version) -> None:
        roster, version, endpoints = self._roster, server.versions.current, server.endpoints.values()
        was_in_use = any(each.health.in_service for each in endpoints)
        for endpoint in endpoints:
            self._monitor.note_stop(endpoint)
        if version.differs_from(before):
            log.info(
                "version_changed", pool=roster.name, endpoint=server.url, was=before.label, now=version.label
            )
            for endpoint in endpoints:
                roster.listener.cache_voided(endpoint.name)
        self._refresh()  # At once, so that no further request is given a pair that does not match.
        if before.weights and version.weights != before.weights and version.engine == before.engine:
            if was_in_use:
                self._caches.weights_changed_in_use(server)
            for endpoint in endpoints:
                for call in list(endpoint.progress.calls):
                    call.caller.weights_changed(endpoint.name)
