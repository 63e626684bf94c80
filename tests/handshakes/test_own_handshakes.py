"""Handshakes that are not built in: declared in the config, or installed by another package."""

import json
import re
import textwrap

import pytest
from pydantic import ValidationError

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.engines.base import Facts, Peer, Request
from pdproxy.engines.settings import EngineSettings, make_handshake
from pdproxy.settings import Settings
from tests.handshakes.rigs import EXAMPLES, example, request, rig_for, right_text
from tests.sim.legs import CHAT

ID = "0" * 31 + "7"
PREFILL, DECODE = Peer("[fd00::5]", 8998, Facts(), rank=2), Peer("decode", None, Facts())
MANUAL = EXAMPLES.parents[1] / "docs/handshakes.md"


def declared(**declaration):
    return make_handshake(EngineSettings(engine="declared", handshake={"private_fields": []} | declaration))


def decode_leg(declaration, answer=None, **body):
    asked = Request(APIS[CHAT], Body.parse(json.dumps(body).encode()), ID)
    return declared(decode=declaration).decode_leg(asked, PREFILL, DECODE, answer)


@pytest.mark.parametrize("name", sorted(file.stem for file in EXAMPLES.glob("*.yaml")))
def test_each_example_is_valid(name):
    assert name.startswith(Settings(**example(name)).engine)


def test_values_are_set_copied_and_removed():
    declaration = {
        "remove": ["user", "extra.old", "absent.too"],
        "set": {
            "kv": "<answer.choices.0.kv>",
            "kv.kind": "generation",
            "extra.peer": "tcp://<prefill.host>:<prefill.bootstrap_port>/<id>",
            "ids": ["<number>", "<decode.rank>", "<<id>", "a < b"],
        },
        "headers": {"X-Rank": "<prefill.rank>", "X-Unset": "<decode.rank>"},
    }
    answer = {"choices": [{"kv": {"block": 2**63 - 1, "kind": "context"}}]}
    leg = decode_leg(declaration, answer, user="<id>", prompt="<id>", extra={"old": 1, "kept": 2})
    assert json.loads(leg.body.encode()) == {
        "prompt": "<id>",
        "extra": {"kept": 2, "peer": f"tcp://[fd00::5]:8998/{ID}"},
        "kv": {"block": 2**63 - 1, "kind": "generation"},
        "ids": [2**40 + 7, None, "<id>", "a < b"],
    }
    assert leg.headers == {"X-Rank": "2"}


@pytest.mark.parametrize(
    "answer", [{}, {"kv": None}, {"kv": []}, {"kv": [{}]}, {"kv": 7}, {"kv": ["a\r\nb: c"]}]
)
def test_an_answer_without_a_usable_value_offers_no_kv(answer):
    assert decode_leg({"headers": {"X-Kv": "<answer.kv.0>"}}, answer) is None


@pytest.mark.parametrize(
    ("declaration", "complaint"),
    [
        ({"decode": {"set": {"a": ["<prefil.host>"]}}}, "handshake.decode: <prefil.host> has no value"),
        ({"prefill": {"set": {"a": "<answer.a>"}}}, "its own answer"),
        ({"order": "concurrent", "decode": {"set": {"a": "<answer.a>"}}}, "only with `order: sequential`"),
        ({"decode": {"headers": {"Content-Length": "1"}}}, "sets this header itself"),
        ({"decode": {"headers": {"X-A": "a\nb"}}}, "handshake.decode.headers.X-A"),
        ({"decode": {"sets": {}}}, "handshake.decode.sets: engine declared has no such option"),
        ({"private_fields": ["prompt"]}, "clients need prompt"),
        ({"paths": ["/v2/chat"]}, "choose from /v1/chat/completions"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(declaration, complaint):
    with pytest.raises(ValidationError, match=re.escape(complaint)):
        declared(**declaration)


async def test_declared_private_fields_pass_neither_way(tmp_path):
    rig = rig_for("declared", tmp_path)
    rig.settings["handshake"]["private_fields"] += ["ticket", "system_fingerprint"]
    async with rig:
        for stream in (False, True):
            answer = await rig.post(CHAT, request(CHAT, stream=stream, ticket="forged"))
            assert answer.status == 200 and b"system_fingerprint" not in answer.raw
        assert not [leg for engine in rig.engines for leg in engine.requests if "ticket" in leg.body]
        rig.decode.inject("refuse", status=400, body={"error": {"message": "Bad: {'ticket': 'at 10.0.0.5'}"}})
        answer = await rig.post(CHAT, request(CHAT))
        assert answer.status == 400 and b"Bad" in answer.raw and b"10.0.0.5" not in answer.raw


@pytest.mark.parametrize("serves_whole", [True, False])
async def test_without_kv_decode_serves_whole_if_it_can_and_else_prefill_runs_again(serves_whole, tmp_path):
    rig = rig_for("declared", tmp_path)
    rig.settings["handshake"]["serves_whole"] = serves_whole
    async with rig:
        rig.prefill.inject("null_params")
        assert (await rig.post(CHAT, request(CHAT))).text == right_text(rig, CHAT, request(CHAT))
        assert rig.decode.counters["transfers"] == (not serves_whole)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(source, target)` makes a package whose entry point `acme` is `target` in that source."""

    def install(source, target):
        module = re.sub(r"\W", "_", tmp_path.name)
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
        (info := tmp_path / "acme-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[pdproxy.handshakes]\nacme = {module}:{target}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


async def test_the_manuals_example_of_an_installed_handshake_serves(install, tmp_path):
    install(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], "Acme")
    rig = rig_for("vllm", tmp_path, handshake={"zone": "east"})
    rig.settings["engine"] = "Acme"
    async with rig:
        assert (await rig.post(CHAT, request(CHAT))).text == right_text(rig, CHAT, request(CHAT))
        assert rig.decode.counters["transfers"] == 1
        assert rig.decode.requests[0].body["zone"] == "east"


@pytest.mark.parametrize(
    ("source", "engine", "complaint"),
    [
        ("import absent_module", "acme", "No module named 'absent_module'"),
        ("from pdproxy.engines.base import Handshake as Acme", "acme", "not a complete subclass"),
        ("", "acmee", r"choose one of vllm, .*, acme"),
    ],
)
def test_a_handshake_that_cannot_be_loaded_is_named(install, source, engine, complaint):
    install(source, "Acme")
    with pytest.raises(ValidationError, match=complaint):
        EngineSettings(engine=engine)
