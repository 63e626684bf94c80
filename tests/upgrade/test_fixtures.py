"""What each release stored opens whole, and what it showed is still shown."""

import datetime
import json

import pytest

from pdsim.engine import SimEngine
from pdsim.workloads import open_workload
from tests.replicas.processes import eventually
from tests.upgrade.observed import CONVERSATIONS, LOAD_CONFIGS, converse, interface, kept, load_redis
from tests.upgrade.site import CHECKOUT, FIXTURES, Site, conversation, read_lines
from tests.upgrade.write_fixtures import READ_PROFILES, run


@pytest.fixture(params=["0.1.0", "0.2.0"])
def fixtures(request):
    return FIXTURES.with_name(request.param)


@pytest.fixture
def found(fixtures):
    return json.loads((fixtures / "found.json").read_text())


def like(old, new):
    """`new`, without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: like(old[name], item) for name, item in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(like, old, new))
    return new


def test_config_files_mean_the_same(fixtures, found):
    assert run(CHECKOUT, "-c", LOAD_CONFIGS, fixtures / "configs") == found["configs"]


def test_profiles_mean_the_same(fixtures, found):
    today = run(CHECKOUT, "-c", READ_PROFILES, fixtures / "profiles")
    assert like(found["profiles"], today) == found["profiles"]


def test_the_usage_file_adds_up_the_same(fixtures, found):
    today = run(CHECKOUT, "-m", "pdproxy", "usage", fixtures / "usage.jsonl", "--format", "json")
    assert like(found["usage"], today) == found["usage"]


def test_the_recording_opens_with_every_request(fixtures):
    recorded = read_lines(fixtures / "recording.jsonl")
    workload = open_workload(str(fixtures / "recording.jsonl"))
    played = [turn.request for _, user in zip(recorded, workload.users(1.0, 1)) for turn in user]  # noqa: B905
    assert sorted(each.input_tokens for each in played) == sorted(each["input_tokens"] for each in recorded)


async def test_the_same_requests_get_the_same_fingerprints_and_names(fixtures, found, tmp_path):
    async with Site(tmp_path, fixtures) as site:
        replica = await site.start_replica(CHECKOUT, "--disaggregate", "always")
        await converse(replica)
        assert set(found["interface"]) - set(await interface(replica)) == set()
        await replica.stop()

    def identities(folder):
        lines = read_lines(folder / "recording.jsonl")
        return sorted((each["session"], each["tenant"], each["blocks"], each["size_bytes"]) for each in lines)

    assert identities(tmp_path) == identities(fixtures)


async def test_sessions_caches_and_totals_are_taken_over_from_its_redis(fixtures, found, tmp_path):
    async with Site(tmp_path, fixtures) as site:
        # The ports have five digits then and now, so the lengths inside the stored values stay right.
        moved = dict(zip(found["engines"], [each.url for each in site.prefills + site.decodes], strict=True))
        (stored,) = found["usage"]["totals"]
        moved[f":{stored['day']}"] = f":{datetime.datetime.now(datetime.UTC).date()}"
        load_redis(site.redis.client, found["redis"], moved)
        replica = await site.start_replica(CHECKOUT, "--disaggregate", "always")
        (totals,) = await replica.totals()
        assert like(stored, totals) | {"day": stored["day"]} == stored

        assert len({prefill for (prefill,) in found["prefills"]}) > 1
        for number in reversed(CONVERSATIONS):
            path, text, session = conversation(number, turn=2)
            if number % 3:  # Only its prompt tells where it belongs.
                session = None
            else:  # Only its session does.
                text = f"Another topic {number:2}."
            await replica.send(path, text, session)
            await eventually(replica.booked, 0)
            assert site.prefills_that_saw(text) == found["prefills"][number]


@pytest.mark.parametrize("fixtures", ["0.2.0"], indirect=True)
async def test_stored_responses_and_fleet_changes_are_taken_over_from_its_redis(fixtures, found, tmp_path):
    before = found["kept"]
    async with Site(tmp_path, fixtures) as site, SimEngine("vllm", "decode") as added:
        urls = [each.url for each in [*site.prefills, *site.decodes, added]]
        load_redis(site.redis.client, before["redis"], dict(zip(before["engines"], urls, strict=True)))
        replica = await site.start_replica(CHECKOUT)
        assert like(before["shown"], await kept(replica, before["chain"])) == before["shown"]
        await replica.extend(before["chain"], "Where does it end?")
