"""Finding an engine's event sockets, and the settings."""

import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from pdproxy.fleet.kv_events.settings import KvEventsSettings
from pdproxy.fleet.kv_events.sources import Source, discover


def vllm(**config):
    return {"/kv_event_sources": {"0": {"endpoint": "tcp://*:1"}, "1": config}}


def sglang(**config):
    return {"/server_info": {"kv_events_config": json.dumps({"publisher": "zmq", **config})}}


async def found(answers, url="http://p1:8000"):
    async def get_json(path):
        return answers.get(path)

    return await discover(url, 1, get_json)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (
            vllm(endpoint="tcp://*:5558", replay_endpoint="tcp://0.0.0.0:5658", topic="kv"),
            Source(address="tcp://p1:5558", replay_address="tcp://p1:5658", topic="kv"),
        ),
        (vllm(endpoint="tcp://10.0.0.2:5558"), Source(address="tcp://10.0.0.2:5558", bind=True)),
        (vllm(endpoint="ipc:///run/kv"), Source(address="ipc:///run/kv")),
        (
            sglang(replay_endpoint="tcp://*:5657"),
            Source(address="tcp://p1:5558", replay_address="tcp://p1:5658"),
        ),
        (sglang(endpoint="tcp://0.0.0.0:7000"), Source(address="tcp://p1:7001")),
        (sglang(endpoint="tcp://10.0.0.5:7000", bind=True), Source(address="tcp://10.0.0.5:7001")),
        (sglang(endpoint="tcp://10.0.0.2:7000"), Source(address="tcp://10.0.0.2:7001", bind=True)),
        (
            {"/kv_event_sources": {"10": {"endpoint": "tcp://*:5567"}, "9": {"endpoint": "tcp://*:5566"}}},
            Source(address="tcp://p1:5567"),
        ),
        ({}, None),
        ({"/kv_event_sources": {}, "/server_info": {"kv_events_config": None}}, None),
        ({"/kv_event_sources": [1], "/server_info": "busy"}, None),
        (vllm(endpoint="inproc://kv"), None),
    ],
)
async def test_discovery(answers, expected):
    assert await found(answers) == expected


async def test_a_wildcard_becomes_the_endpoints_ipv6_host():
    source = await found(vllm(endpoint="tcp://[::]:5558"), "http://[fd00::5]:8000")
    assert source == Source(address="tcp://[fd00::5]:5558")


@pytest.mark.parametrize("url", ["HTTP://P1:8000/", "p1:8000", "http://p1:8000/v1"])
def test_a_configured_source_is_found_however_the_url_is_written(url):
    settings = KvEventsSettings(sources={url: {"address": "tcp://p1:5557/"}})
    assert settings.source_of("http://p1:8000", 2) == Source(address="tcp://p1:5559")
    assert settings.source_of("http://p2:8000", 0) is None


@pytest.mark.parametrize("address", ["p1:5557", "http://p1:5557", "tcp://p1"])
def test_a_bad_address_is_refused_with_the_right_form(address):
    with pytest.raises(ValidationError, match="tcp://HOST:PORT"):
        Source(address=address)


def test_without_pyzmq_only_enabling_fails_and_names_the_package():
    program = (
        "import sys; sys.modules['zmq'] = None\n"
        "from pdproxy.fleet.kv_events.settings import KvEventsSettings as Settings\n"
        "print(Settings().enabled); Settings(enabled=True)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert "pip install pyzmq" in result.stderr
