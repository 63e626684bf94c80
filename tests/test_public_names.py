"""Every name that a release has offered keeps working. Names may be added, and none may go."""

import json
from pathlib import Path

import pytest

from pdproxy.engines import HANDSHAKES
from tests import public_names

RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text())


def breaks_callers(released, today):
    """Why a call that fitted the released parameters might not fit today's, or None."""
    positional = [each.rstrip("=") for each in released if not each.startswith("*")]
    if [each.rstrip("=") for each in today[: len(positional)]] != positional:
        return "the positional parameters changed"
    was_optional = {each.strip("*="): each.endswith("=") for each in released}
    is_optional = {each.strip("*="): each.endswith("=") for each in today}
    if gone := was_optional.keys() - is_optional.keys():
        return f"{sorted(gone)} are gone"
    if needed := [name for name, optional in is_optional.items() if was_optional.get(name, True) > optional]:
        return f"{needed} are now required"
    return None


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        (["a", "b=", "*c="], False),
        (["a=", "b=", "c=", "d="], False),
        (["b=", "a", "*c="], True),
        (["a", "b", "*c="], True),
        (["a", "b="], True),
        (["a", "b=", "*c=", "*d"], True),
    ],
)
def test_a_change_of_parameters_is_judged_by_its_callers(today, breaks):
    assert bool(breaks_callers(["a", "b=", "*c="], today)) == breaks


@pytest.mark.parametrize("name", RELEASED["python"])
def test_python_name(name):
    today = public_names.members(public_names.look_up(name))
    problems = {
        member: breaks_callers(released, today[member]) if member in today else "it is gone"
        for member, released in RELEASED["python"][name].items()
    }
    assert {member: problem for member, problem in problems.items() if problem} == {}


def test_settings_and_engines():
    assert set(RELEASED["settings"]) - set(public_names.settings()) == set()
    assert set(RELEASED["engines"]) - set(HANDSHAKES) == set()


@pytest.mark.parametrize("kind", ["log_events", "error_codes", "routes"])
def test_words_on_the_wire(kind):
    source = public_names.source()
    assert [word for word in RELEASED[kind] if f'"{word}"' not in source] == []
