"""`pdproxy check` on real engines, set up rightly and wrongly."""

import subprocess
import sys
from functools import partial

import pytest

from tests.real_engines import servers
from tests.real_engines.launches import LAUNCHES, Launch

KEY = "the-engines-key"


def check(*flags):
    command = [sys.executable, "-m", "pdproxy", "check", "--request-timeout-s=300", "--probe-timeout-s=20"]
    result = subprocess.run([*command, *map(str, flags)], capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result.returncode, " ".join(result.stdout.split())


def careless_vllm(ports):
    """With a key, and without a connector, cached-token details or /server_info."""
    launch = LAUNCHES["vllm-prefill"](ports)
    command = [word for word in launch.command if word != "--enable-prompt-tokens-details"]
    at = command.index("--kv-transfer-config")
    environment = launch.environment | {"VLLM_API_KEY": KEY, "VLLM_SERVER_DEV_MODE": "0"}
    return Launch(command[:at] + command[at + 2 :], environment, ready_path="/health")


@pytest.fixture(scope="module")
def careless():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LAUNCHES, "vllm-careless", careless_vllm)
        with servers.running("vllm-careless") as (server,):
            yield server


def llamacpp_in(folder, ports):
    launch = LAUNCHES["llamacpp-prefill"](ports)
    launch.command[launch.command.index("--slot-save-path") + 1] = str(folder)
    return launch


@pytest.fixture(scope="module")
def sglang(shared):
    return shared("sglang-prefill", "sglang-decode", "sglang-unsplit")


def test_a_sound_vllm_pair(vllm_pair):
    prefill, decode = vllm_pair
    status, said = check("--prefill", prefill.url, "--decode", decode.url)
    assert "KV moved: decode loaded" in said
    assert (status, said.endswith("0 problems, 0 warnings.")) == (0, True)


def test_swapped_vllm_roles(vllm_pair):
    prefill, decode = vllm_pair
    status, said = check("--prefill", decode.url, "--decode", prefill.url)
    assert status == 1
    assert f"FAIL prefill {decode.url}: it was started for the role decode" in said


@pytest.mark.parametrize("engine", ["sglang", "vllm-push"], ids=["another engine", "another connector"])
def test_the_wrong_handshake_for_vllm(vllm_pair, engine):
    prefill, decode = vllm_pair
    status, said = check("--engine", engine, "--prefill", prefill.url, "--decode", decode.url)
    assert (status, said.count("Fix: Use --engine vllm.")) == (1, 2)


def test_a_model_name_that_the_engines_do_not_know(vllm_pair):
    prefill, decode = vllm_pair
    status, said = check("--prefill", prefill.url, "--decode", decode.url, "--models", "large")
    assert (status, "no endpoint lists large; they list smol" in said) == (1, True)


def test_a_wrong_key(vllm_pair, careless):
    status, said = check("--prefill", careless.url, "--decode", vllm_pair[1].url, "--engine-api-key", "guess")
    assert (status, "answered 401" in said, "Fix: Set engine_api_key" in said) == (1, True, True)


def test_a_prefill_without_a_connector(vllm_pair, careless):
    status, said = check("--prefill", careless.url, "--decode", vllm_pair[1].url, "--engine-api-key", KEY)
    assert (status, "prefill handed nothing over" in said, "--kv-transfer-config" in said) == (1, True, True)


def test_a_decode_without_a_connector(vllm_pair, careless):
    status, said = check("--prefill", vllm_pair[0].url, "--decode", careless.url, "--engine-api-key", KEY)
    assert (status, "computed the prompt itself" in said, KEY in said) == (1, True, False)


def test_a_missing_cached_token_flag(careless):
    status, said = check("--unsplit", careless.url, "--engine-api-key", KEY)
    assert (status, "Fix: Restart it with --enable-prompt-tokens-details." in said) == (0, True)


def test_a_sound_sglang_pair(sglang):
    prefill, decode, _ = sglang
    status, said = check("--engine", "sglang", "--prefill", prefill.url, "--decode", decode.url)
    assert "KV moved" in said
    assert (status, said.endswith("0 problems, 0 warnings.")) == (0, True)


def test_sglang_in_the_wrong_roles(sglang):
    prefill, decode, unsplit = sglang
    flags = ("--prefill", decode.url, "--decode", prefill.url, "--decode", unsplit.url)
    status, said = check("--engine", "sglang", *flags)
    assert status == 1
    assert all(f"List it under --{role}" in said for role in ("prefill", "decode", "unsplit"))


def test_a_wrong_bootstrap_port_for_sglang(sglang):
    prefill, decode, _ = sglang
    flags = ("--prefill", prefill.url, decode.ports["transfer"], "--decode", decode.url)
    status, said = check("--engine", "sglang", *flags)
    assert (status, f"Use --prefill {prefill.url} {prefill.ports['transfer']}," in said) == (1, True)


def test_sglang_without_the_engine_flag(sglang):
    prefill, decode, _ = sglang
    status, said = check("--prefill", prefill.url, "--decode", decode.url)
    assert (status, said.count("Fix: Use --engine sglang.")) == (1, 2)


def test_llamacpp_with_and_without_a_shared_folder(monkeypatch, tmp_path_factory):
    shared, own = tmp_path_factory.mktemp("slots"), tmp_path_factory.mktemp("slots")
    folders = {"check-prefill": shared, "check-decode": shared, "check-stray": own}
    for name, folder in folders.items():
        monkeypatch.setitem(LAUNCHES, name, partial(llamacpp_in, folder))
    with servers.running(*folders) as (prefill, decode, stray):
        flags = ("--prefill", prefill.url, "--decode", decode.url, "--decode", stray.url)
        status, said = check("--engine", "llamacpp", *flags)
    assert f"ok pair {prefill.url} -> {decode.url}: KV moved" in said
    assert f"FAIL pair {prefill.url} -> {stray.url}" in said
    assert (status, "Fix: Start both servers with --slot-save-path" in said) == (1, True)
