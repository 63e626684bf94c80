"""Other routers' command lines."""

import re
from pathlib import Path

import pytest

from pdproxy.cli import main
from pdproxy.config import ConfigError, compat

PAIR = "--prefill http://p:1 8998 --prefill http://q:1 none --decode http://d:1 "
SELECTORS = "--prefill-selector app=x role=p --decode-selector app=x role=d "


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (f"--pd-disaggregation {PAIR} --policy cache_aware", f"--engine sglang {PAIR}"),
        (f"--engine vllm --pd-disaggregation {PAIR}", PAIR),
        (f"--vllm-pd-disaggregation {PAIR} --kv-connector=mooncake", f"--engine vllm-mooncake {PAIR}"),
        (
            f"--vllm-pd-disaggregation {PAIR} --decode-policy power_of_two --policy consistent_hash",
            f"{PAIR} --prefill-policy session_hash --decode-policy least_tokens",
        ),
        (
            "--worker-urls http://a:1 http://b:1 --prometheus-port 9 --prometheus-host :: --log-level warn",
            "--unsplit a:1 --unsplit b:1 --admin-port 9 --admin-host :: --log-level warning",
        ),
        (
            f"--pd-disaggregation --service-discovery {SELECTORS} --selector app=x",
            f"--engine sglang {SELECTORS} --kubernetes-port 80 --kubernetes-namespace *",
        ),
        (
            "--service-discovery-port 8 --service-discovery --selector a=b --service-discovery-namespace n",
            "--unsplit-selector a=b --kubernetes-port 8 --kubernetes-namespace n",
        ),
        ("--pd-disaggregation", "--engine sglang --start-empty"),
    ],
)
def test_their_command_line_means_the_same_as_ours(load, theirs, ours):
    assert dict(load(theirs)) == dict(load(ours))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--request-timeout-secs 60", "--request-timeout-secs: use --request-timeout-s."),
        ("--cache-threshold=0.5", "--cache-threshold: not needed"),
        ("--api-key k", "--engine-api-key"),
        ("--kv-connector moriio", "choose nixl or mooncake"),
        ("--service-discovery", "add --prefill-selector"),
        ("--policy fastest", "policy: it must be 'kv_aware'"),
    ],
)
def test_another_flag_of_theirs_is_explained(load, flags, words):
    with pytest.raises(ConfigError) as raised:
        load(PAIR + flags)
    assert words in str(raised.value)


def test_all_that_is_refused_is_reported_at_once(load):
    refused = ["--api-key", "--cache-threshold", "--log-json", "--queue-size", "--kv-connector", "--port"]
    given = "--api-key s3cret --cache-threshold=0.5 --log-json --queue-size 9 --kv-connector moriio --port x"
    with pytest.raises(ConfigError, match="6 problems") as raised:
        load(PAIR + given)
    assert [line.split()[0].rstrip(":") for line in str(raised.value).splitlines()[1:]] == refused
    assert "s3cret" not in str(raised.value)


def their_flags():
    lines = Path(__file__).with_name("their_flags.txt").read_text().splitlines()
    return [flag for line in lines if not line.startswith("#") for flag in line.split()]


def test_every_flag_of_theirs_works_or_has_advice_that_names_real_flags(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    ours = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    for flag in their_flags():
        translated = compat.translate(["--prefill-selector", "a=b", flag, "nixl"])
        if not {word for word in translated if word.startswith("--")} <= ours:
            assert (advice := compat.advice(flag)), flag
            assert set(re.findall(r"--[a-z-]+", advice)) <= ours, flag
