"""Keys change without a restart, and a deleted key stops working even if the rest of the edit is wrong."""

from contextlib import asynccontextmanager

import pytest

from pdproxy.app import reloading
from pdproxy.config import Source
from pdproxy.config.revocation import without_deleted_keys
from tests.fleet.site import QUICK, Site
from tests.support.rig import until


@asynccontextmanager
async def watched(file, text):
    """A replica that follows a config file, its engine, and a function that edits the file."""
    async with Site() as site:
        engine = await site.engine("whole")
        file.write_text(text)
        source = Source(QUICK | {"unsplit": [engine.url]}, file)
        settings = source.load()
        replica = await site.replica(**settings.model_dump(exclude_unset=True))

        async def edit(text):
            before = dict(replica.app.config_state)
            file.write_text(text)
            await until(lambda: replica.app.config_state != before)

        async with reloading.Reloader(source, settings).watching(replica.app):
            yield replica, engine, edit


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "LOOK_S", 0.02)
    return tmp_path / "pdproxy.yaml"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def statuses(replica, *keys):
    return [(await replica.post(bearer(key))).status for key in keys]


async def test_a_tenants_key_is_rotated_under_an_open_stream(file):
    async with watched(file, "tenants: {a: {keys: [old]}}") as (replica, engine, edit):
        finish = await replica.held_stream(engine, headers=bearer("old"))
        await edit("tenants: {a: {keys: [old, new]}}")
        assert await statuses(replica, "old", "new") == [200, 200]
        await edit("tenants: {a: {keys: [new]}}")
        assert await statuses(replica, "old", "new") == [401, 200]
        assert (await finish()).tenant == "a"


async def test_the_admin_token_is_rotated_and_removing_it_opens_nothing(file):
    async with watched(file, "admin_token: old") as (replica, _, edit):

        async def accepted():
            base = f"http://127.0.0.1:{replica.app.admin_port}"
            calls = {
                key: replica.call("GET", "/admin/state", None, bearer(key), base) for key in ("old", "new")
            }
            return [key for key, call in calls.items() if (await call).status == 200]

        assert await accepted() == ["old"]
        await edit("admin_token: new")
        assert (await accepted(), replica.app.config_state["needs_restart"]) == (["new"], [])
        await edit("max_wait_s: 9")
        assert await accepted() == []


async def test_a_rejected_edit_is_a_metric_and_still_revokes_the_key_that_it_deleted(file):
    async with watched(file, "api_keys: [leaked, kept]") as (replica, _, edit):
        await edit("api_keys: [kept, added]\nttft_targt: 2")
        assert b"pdproxy_config_rejected 1.0" in (await replica.admin("GET", "/metrics")).raw
        assert await statuses(replica, "leaked", "kept", "added") == [401, 200, 401]
        await edit("api_keys: [kept, added]\nttft_target: 2")
        assert b"pdproxy_config_rejected 0.0" in (await replica.admin("GET", "/metrics")).raw
        assert await statuses(replica, "leaked", "kept", "added") == [401, 200, 200]


ACCEPTED = "tenants:\n  a: {keys: [k1, k10]}\n  b: {keys: ['${B_KEY}']}\n"


@pytest.mark.parametrize(
    ("rejected", "left"),
    [
        (ACCEPTED + "oops: [", "k1 k10 kb flag"),
        (ACCEPTED.replace("k1, ", "") + "oops: [", "k10 kb flag"),
        (ACCEPTED.replace("  b:", "#  b:"), "k1 k10 flag"),
        (ACCEPTED.replace("  b:", "b:"), "k1 k10 kb flag"),
        (ACCEPTED.replace("tenants", "tennants"), "k1 k10 kb flag"),
        (ACCEPTED + "api_keys: []", "k1 k10 kb flag"),
        ("", "k1 k10 kb flag"),
    ],
    ids=["typo", "deleted", "commented out", "misplaced", "misspelled", "key from a flag", "empty"],
)
def test_only_a_key_that_has_left_the_text_is_revoked(file, monkeypatch, rejected, left):
    monkeypatch.setenv("B_KEY", "kb")
    file.write_text(ACCEPTED)
    settings = Source({"start_empty": True, "api_keys": ["flag"]}, file).load()
    settings, count = without_deleted_keys(settings, ACCEPTED.encode(), rejected.encode("utf-16"))
    keys = [*settings.tenants["a"].keys, *settings.tenants["b"].keys, *settings.api_keys]
    assert ([key.get_secret_value() for key in keys], count) == (left.split(), 4 - len(left.split()))


def test_a_key_is_revoked_by_a_file_that_is_not_valid_text(file, monkeypatch):
    monkeypatch.setenv("B_KEY", "kb")
    file.write_text(ACCEPTED)
    settings = Source({"start_empty": True}, file).load()
    rejected = ACCEPTED.replace("k1, ", "").encode() + b"# \xa7"
    assert without_deleted_keys(settings, ACCEPTED.encode(), rejected)[1] == 1
