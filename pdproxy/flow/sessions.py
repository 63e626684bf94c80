"""The end of a session, which only a trainer announces."""

from pdproxy.flow.aside import send_aside
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.routing.claims import Role


def end_session(dispatcher: Dispatcher, session: str) -> None:
    """Free its cache room on every replica, and on the engines that can use the news."""
    pool, mirror = dispatcher.pool, dispatcher.ledger.mirror
    names = {*mirror.index.holders_of(session), *(mirror.pins.get(role, session) for role in Role)}
    endpoints = [pool.endpoints[name] for name in names if name in pool.endpoints]
    for endpoint in endpoints:
        dispatcher.ledger.end_session(endpoint.name, session)
    for endpoint in {each.server: each for each in endpoints}.values():
        if leg := pool.handshake.end_session_leg(session, endpoint.facts):
            pool.access.tasks.spawn(send_aside(endpoint, leg), "end session")
