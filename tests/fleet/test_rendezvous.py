"""Replicas of different releases must send a session to the same place."""

import pytest

from pdproxy.common.rendezvous import rank_by_hash

WEIGHTS = {"a": 1.0, "b": 2.0, "c": 0.5, "d": 1.0}


@pytest.mark.parametrize(
    ("options", "released"),
    [
        pytest.param({}, "bbbbbbddbcdddbbbddbdbdbd", id="regions, pools and groups"),
        pytest.param({"seed": 1}, "babcabcdbaaadbbaddaaabbc", id="pairings"),
        pytest.param({"separator": ""}, "bdcaabbabaadbaababbbbbbb", id="session_hash"),
    ],
)
def test_sessions_go_where_the_first_release_sent_them(options, released):
    assert "".join(rank_by_hash(WEIGHTS, f"s{number}", **options)[0] for number in range(24)) == released
