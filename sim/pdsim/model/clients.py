"""The simulated clients: they play a workload's turns, start sub-agents, and send refused requests again."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from pdsim.model.clock import Clock
from pdsim.model.engine import Engine
from pdsim.model.flight import Flight
from pdsim.workloads import Turn

_Then = Callable[[], None]


class Router(Protocol):
    def set_endpoints(self, prefills: Sequence[Engine], decodes: Sequence[Engine]) -> None: ...
    def serve(self, flight: Flight) -> None: ...
    def end_session(self, session: str) -> None: ...


class Clients:
    """Each request goes to a replica drawn by lot, as behind a plain load balancer."""

    def __init__(
        self, clock: Clock, routers: Sequence[Router], seed: int, *, sessions: bool, retries: int
    ) -> None:
        self.flights: list[Flight] = []
        self._clock = clock
        self._routers = routers
        self._rng = random.Random(seed)
        self._sessions = sessions
        self._retries = retries

    def admit(self, users: Iterator[Iterator[Turn]]) -> None:
        """Start each user when its first turn is due."""
        if (user := next(users, None)) is not None:
            turn = next(user)
            self._clock.after(turn.think_s - self._clock.now, self._send, turn, user, None)
            self._clock.after(turn.think_s - self._clock.now, self.admit, users)

    def _send(self, turn: Turn, rest: Iterator[Turn], then: _Then | None) -> None:
        request = turn.request if self._sessions else turn.request._replace(session=None)
        now, conversation = self._clock.now, turn.request.session or len(self.flights)
        flight = Flight(request, now, conversation, partial(self._answered, rest, then), self._refused)
        self.flights.append(flight)
        self._route(flight)

    def _route(self, flight: Flight) -> None:
        self._rng.choice(self._routers).serve(flight)

    def _refused(self, flight: Flight, retry_after_s: float) -> None:
        flight.refusals += 1
        if flight.refusals <= self._retries:
            self._clock.after(retry_after_s, self._route, flight)
        else:
            flight.refused = True
            flight.end(self._clock.now)

    def _answered(self, rest: Iterator[Turn], then: _Then | None, flight: Flight) -> None:
        """Sub-agents that this answer starts run side by side. The conversation goes on after the last."""
        session, sub_agents = flight.request.session, flight.request.sub_agents
        running = len(sub_agents)

        def sub_agent_done() -> None:
            nonlocal running
            running -= 1
            if not running:
                self._go_on(rest, then, session)

        for turns in sub_agents:
            self._go_on(iter(turns), sub_agent_done, None)
        if not sub_agents:
            self._go_on(rest, then, session)

    def _go_on(self, turns: Iterator[Turn], then: _Then | None, session: str | None) -> None:
        """`then` is given for a sub-agent, and is called after its last turn."""
        if turn := next(turns, None):
            if session and not then and turn.request.session != session:
                for router in self._routers:
                    router.end_session(session)
            self._clock.after(turn.think_s, self._send, turn, turns, then)
        elif then:
            then()
