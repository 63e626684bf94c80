"""The orders in which an attempt's calls can go. A handshake chooses one by what it is, not by name."""

from pdproxy.flow.attempt import Attempt
from pdproxy.flow.errand import Errand
from pdproxy.flow.orders.alone import Slice, Whole
from pdproxy.flow.orders.by_slots import BySlots
from pdproxy.flow.orders.in_turn import InTurn
from pdproxy.flow.orders.side_by_side import SideBySide
from pdproxy.routing.router import Placement


def attempt_at(errand: Errand, placement: Placement) -> Attempt:
    handshake = errand.dispatcher.pool.handshake
    if placement.decode is None:
        return Slice(errand, placement)
    if handshake.uses_slots:
        return BySlots(errand, placement)
    if placement.prefill is None:
        return Whole(errand, placement)
    return (SideBySide if handshake.concurrent else InTurn)(errand, placement)
