"""What the docs show keeps working: their Python snippets, the members that they name, and the settings."""

import ast
import json
import re
from pathlib import Path

from pdproxy.engines import HANDSHAKES
from pdproxy.engines.base import Handshake, SlotHandshake
from pdproxy.settings import Settings
from pdsim.engine import SimEngine
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig
from tests.upgrade.site import CHECKOUT

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
MANUAL = "\n".join(page.read_text() for page in sorted(CHECKOUT.glob("docs/**/*.md")))
SNIPPETS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def snippet_with(word):
    (found,) = [snippet for snippet in SNIPPETS if word in snippet]
    return found


def first_column(heading):
    """The names in the first column of the table that starts with `heading`."""
    rows = MANUAL.split(heading)[1].split("\n\n")[0].splitlines()[2:]
    return [name for row in rows for name in re.findall(r"`(?:await )?(\w+)", row.split("|")[1])]


def test_no_snippet_is_left_unrun():
    run_by = {
        "messages.create(": "tests/observe/test_clients_page.py",
        "previous_response_id=": "tests/stored/test_conversations.py",
        "class Acme(": "tests/handshakes/test_own_handshakes.py",
        "SimEngine(": "this file",
    }
    assert sorted(map(snippet_with, run_by)) == sorted(SNIPPETS)


async def test_the_snippet_with_simulated_engines_passes():
    async def ask_the_router(body):
        async with Rig(
            prefills=0, decodes=0, prefill=[names["prefill"].url], decode=[names["decode"].url]
        ) as rig:
            return (await rig.post(CHAT, body)).text

    names = {"ask_the_router": ask_the_router, "body": body_for(CHAT, "Hello. " * 100)}
    snippet = snippet_with("SimEngine(")
    await eval(compile(snippet, "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


async def test_the_members_that_the_docs_name_exist():
    assert issubclass(SlotHandshake, Handshake)
    async with SimEngine("vllm", "decode") as engine:
        for owner, heading in ((Handshake, "| Override | To |"), (engine, "| Member | Use |")):
            names = first_column(heading)
            assert names
            assert [name for name in names if not hasattr(owner, name)] == []


def setting_paths(schema, definitions, path=""):
    """Every setting, nested ones included, as `pools.*.engine`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, child in schema.get("properties", {}).items():
        yield path + name
        yield from setting_paths(child, definitions, f"{path}{name}.")
    for child in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from setting_paths(child, definitions, f"{path}*.")
    for child in schema.get("anyOf", ()):
        yield from setting_paths(child, definitions, path)


def test_every_released_setting_and_engine_is_still_there():
    schema = Settings.model_json_schema()
    assert set(RELEASED["settings"]) - set(setting_paths(schema, schema["$defs"])) == set()
    assert set(RELEASED["engines"]) - set(HANDSHAKES) == set()
