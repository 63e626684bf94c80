"""Settings as people write them, and what they are told when they get one wrong."""

import pytest

from pdproxy.cli import main
from pdproxy.config import ConfigError
from tests.config import reference

PAIR = "--prefill http://p:1 --decode http://d:1 "
FILE = (
    "# Für später\nengine: sglang\nprefill:\n  - http://p:1 8998\ndecode: [http://d:1]\nlog_level: warning\n"
)
SECRET = "sk-do-not-show"


def test_flags_beat_variables_which_beat_the_file(load):
    file = FILE + "port: 1\nadmin_port: 1\nmax_attempts: 1"
    settings = load("--port 3 --decode http://e:1", file, PDPROXY_PORT="2", PDPROXY_ADMIN_PORT="2")
    assert (settings.port, settings.admin_port, settings.max_attempts) == (3, 2, 1)
    assert [endpoint.url for endpoint in settings.decode] == ["http://e:1"]


def test_variables_alone_will_do_and_kubernetes_own_are_passed_over(load):
    settings = load(
        PDPROXY_PREFILL="http://p:1 8998, http://q:1",
        PDPROXY_DECODE='[{url: "http://d:1", group: 2}]',
        PDPROXY_REDIS_URL="",
        PDPROXY_PORT="tcp://10.0.0.1:8000",
        PDPROXY_REDIS_SERVICE_HOST="10.0.0.2",
    )
    assert [(each.url, each.bootstrap_port) for each in settings.prefill] == [
        ("http://p:1", 8998),
        ("http://q:1", None),
    ]
    assert (settings.decode[0].group, settings.port, settings.redis_url) == ("2", 8000, None)


@pytest.mark.parametrize(
    "saved",
    [
        *(FILE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")),
        FILE.replace("\n", "\r\n"),
        FILE.upper(),
        FILE.replace("log_level", "log-level").replace("//d:1", "//d:1/v1/").replace("http://p", "p"),
        FILE.replace("  - ", "\u00a0\u00a0-\u00a0"),
        FILE.replace("sglang", "\u201csglang\u201d"),
        FILE.replace("\n", " \t\n"),
        f"---\n{FILE}unsplit:\nredis_url:\n---\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    assert dict(load(file=saved)) == dict(load(file=FILE))


@pytest.mark.parametrize(
    ("saved", "line"),
    [
        (FILE.encode() + b"# \xa7\n" + "tenants: {Müller: {keys: k}}".encode(), 7),
        (b"\xef\xbb\xbf\n\n# \xa7", 3),
        ("engine: vllm\r\ntenants: {Фёдя: {keys: k}}".encode("cp1251"), 2),
        (FILE.encode("cp1252"), 1),
        (FILE.encode("utf-16") + b"x", 7),
    ],
)
def test_no_encoding_is_guessed(load, saved, line):
    with pytest.raises(ConfigError, match=rf"c\.yaml: line {line}: .* save the file as UTF-8"):
        load(file=saved)


def test_paths_in_a_file_start_at_the_file_and_those_in_flags_here(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    for file in (tmp_path / "ca.pem", elsewhere / "cert.pem"):
        file.touch()
    settings = load("--tls-cert-file cert.pem", "pools: {a: {unsplit: a:1, engine_ca_file: ca.pem}}")
    assert settings.pools["a"].engine_ca_file == tmp_path / "ca.pem"
    assert settings.tls_cert_file.resolve() == elsewhere / "cert.pem"


def test_pools_inherit_what_they_do_not_set(load):
    file = """
        engine: sglang
        ttft_target: 2
        pools:
          A: {prefill: p:1, decode: d:1, ttft_target: 3}
          b: {unsplit: u:1}
    """
    pools = load(file=file).pool_settings()
    assert {name: (each.engine, each.ttft_target) for name, each in pools.items()} == {
        "A": ("sglang", 3),
        "b": ("unsplit", 2),
    }


def test_text_that_looks_like_a_number_keeps_its_spelling(load):
    file = """
        groups: {1.10: 1, no: 2}
        unsplit: [{url: a:1, group: 1.10}]
        engine_api_key: 0123
        resume: no
        port: 08000
        max_body_bytes: 1_000
    """
    settings = load(file=file)
    assert (list(settings.groups), settings.unsplit[0].group) == (["1.10", "no"], "1.10")
    assert settings.engine_api_key.get_secret_value() == "0123"
    assert (settings.resume, settings.port, settings.max_body_bytes) == (False, 8000, 1000)


@pytest.mark.parametrize(
    ("flags", "file", "variables", "words"),
    [
        ("", None, {}, "no prefill endpoint: name one with --prefill"),
        ("--prefill p:1", None, {}, "no decode endpoint"),
        (PAIR + "--ttft-targt 3", None, {}, "--ttft-targt: no such flag. Did you mean --ttft-target?"),
        (PAIR + "--aliases x", None, {}, "Set `aliases` in a --config file"),
        (PAIR + "--port 70000", None, {}, "--port: it must be less than or equal to 65535"),
        (PAIR + "--engine vlm", None, {}, "--engine: choose one of vllm"),
        (PAIR + "--ttft-target nan", None, {}, "--ttft-target: it must be a finite number"),
        (PAIR + "--decode p:1", None, {}, "http://p:1 is listed twice"),
        (PAIR + "--unsplit u:1", None, {}, "not both"),
        (PAIR + "--workers 2", None, {}, "add --redis-url"),
        (PAIR + "--allowed-prefills 10.0.0.0/8", None, {}, "--allowed-prefills: write HOST:PORT"),
        (PAIR + "--config absent.yaml", None, {}, "absent.yaml: cannot read it"),
        (PAIR, None, {"PDPROXY_REDISURL": "x"}, "Did you mean PDPROXY_REDIS_URL?"),
        (PAIR, None, {"PDPROXY_WORKERS": "two"}, "PDPROXY_WORKERS: it must be a valid integer"),
        ("", FILE + "ttft_taget: 3", {}, "c.yaml: ttft_taget: no such setting. Did you mean `ttft_target`?"),
        (
            "",
            "pools: {a: {decode: [{url: d:1, grup: x}]}}",
            {},
            "pools.a.decode.0.grup: no such setting. Did",
        ),
        ("", "pools: {a: {unsplit: u:1, port: 1}}", {}, "pools.a.port: it belongs at the top level"),
        ("", "pools: {a: {prefill: p:1}}", {}, "name one under pools.a.decode"),
        ("", "pools: {a: {unsplit: u:1}}\nmodels: [m]", {}, "set `models` inside each pool"),
        ("", FILE + "decode: [e:1]", {}, "line 7: `decode` is set twice"),
        ("", FILE + "Log-Level: info", {}, "`log_level` is set twice"),
        ("", FILE + "---\nport: 1", {}, "remove the `---`"),
        ("", "prefill:\n\t- p:1", {}, "indent with spaces"),
        ("", FILE + "models: &all [*all]", {}, "line 7: found unconstructable recursive node"),
        ("", "- p:1", {}, "expected lines such as"),
        ("", FILE + "admin_token: ${NOT_SET}", {}, "NOT_SET, which is not set"),
        ("", FILE + "aliases: {a: b, b: c}", {}, "aliases.a: it names an alias"),
        ("", FILE + "regions: {eu: x:1}", {}, "say which this is with --region"),
        ("", FILE + "regions: {eu: x:1}\nregion: eu", {}, "region_keys"),
        ("", FILE + "shape: {min_prompt_tokens: 9, max_prompt_tokens: 1}", {}, "shape: a minimum is above"),
        ("", "unsplit: [dns+https://a]", {}, "certificate"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_place_and_the_fix(load, flags, file, variables, words):
    with pytest.raises(ConfigError) as raised:
        load(flags, file, **variables)
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (f"{PAIR} --redis-url http://:{SECRET}@r", None),
        (f"{PAIR} --engine-apikey={SECRET}", None),
        (f"{PAIR} --admin-token one {SECRET}", None),
        (f"{PAIR} --api-key {SECRET}", None),
        (f"--prefill http://user:{SECRET}@p:1 --decode d:1", None),
        (f"--prefill http://user:{SECRET} --decode d:1", None),
        (PAIR, f'admin_token: "{SECRET}'),
        (PAIR, f"admin_token: *{SECRET}"),
        (PAIR, f"admin_token: !{SECRET} x"),
        (PAIR, f"admin_token: {SECRET}é"),
        (PAIR, f"admin_token: [{SECRET}]"),
        (PAIR, f"admin_tokn: {SECRET}"),
        (PAIR, f"port: 1\nadmin_token:{SECRET}: 1"),
    ],
)
def test_no_message_shows_a_secret(load, flags, file):
    with pytest.raises(ConfigError) as raised:
        load(flags, file)
    assert SECRET.replace("-", "") not in str(raised.value).replace("-", "").replace("_", "")


def test_a_bad_setting_ends_the_command_with_status_2(capsys):
    assert main(["serve", "--port", "x"]) == 2
    assert capsys.readouterr().err.startswith("pdproxy: --port: ")


def test_the_reference_is_true_to_the_settings():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"
    assert "|  |\n" not in reference.page(), "a setting has no description"
