"""The chart, linted and rendered by Helm. `make test-chart` runs it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pdproxy
from pdproxy import config
from tests.config import recipes
from tests.deploy.chart import CHART, EVERYTHING, IMAGE, Rendered, helm
from tests.support.redis import RedisServer

ROUTE = {"route": {"enabled": True, "parentRefs": [{"name": "public"}]}}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(rendered):
        monkeypatch.setenv("POD_NAME", "pdproxy-1")
        (tmp_path / "pdproxy.yaml").write_text(rendered.config)
        return config.load({}, tmp_path / "pdproxy.yaml")

    return load


def selects(selector, labels):
    return selector.items() <= labels.items()


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_it_passes_the_linter(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_its_version_is_the_programs():
    assert Rendered().container["image"] == f"pdproxy:{pdproxy.__version__}"


def test_the_defaults_load_find_the_example_engines_and_use_the_bundled_redis(load):
    rendered = Rendered("chat")
    settings = load(rendered)
    redis = rendered.one("Service", suffix="-redis")["metadata"]["name"]
    assert settings.redis_url.get_secret_value() == f"redis://{redis}:6379/0"
    assert [port["containerPort"] for port in rendered.container["ports"]] == [8000, 29000]
    assert (settings.host, settings.port, settings.admin_port) == ("0.0.0.0", 8000, 29000)
    engines = [pod["metadata"]["labels"] for pod in recipes.pods_in_manifests()]
    assert settings.selectors().keys() == {"prefill", "decode"}
    for role, selector in settings.selectors().items():
        wanted = dict(term.split("=") for term in selector.split(","))
        assert {labels["role"] for labels in engines if selects(wanted, labels)} == {role}


def test_each_selector_matches_its_own_pods_and_no_others():
    rendered = Rendered(**EVERYTHING)
    proxy = rendered.pod["metadata"]["labels"]
    redis = rendered.one("Deployment", suffix="-redis")["spec"]["template"]["metadata"]["labels"]
    another = Rendered("another").pod["metadata"]["labels"]
    policy = rendered.one("NetworkPolicy", suffix="-redis")["spec"]
    for selector, wanted in [
        (rendered.one("Service")["spec"]["selector"], proxy),
        (rendered.one("Service", suffix="-admin")["spec"]["selector"], proxy),
        (rendered.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"], proxy),
        (policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"], proxy),
        (policy["podSelector"]["matchLabels"], redis),
        (rendered.one("Service", suffix="-redis")["spec"]["selector"], redis),
    ]:
        assert [labels for labels in (proxy, redis, another) if selects(selector, labels)] == [wanted]
    scraped = rendered.one("ServiceMonitor")["spec"]["selector"]["matchLabels"]
    services = [each["metadata"] for each in rendered.all("Service")]
    (admin,) = [each["name"] for each in services if selects(scraped, each["labels"])]
    for scaler in rendered.all("ScaledObject"):
        assert f'service="{admin}"' in scaler["spec"]["triggers"][0]["metadata"]["query"]


@pytest.mark.parametrize("setting", [{}, {"drain_timeout_s": 1800.5}, {"Drain-Timeout-S": "1800"}])
def test_a_pod_has_time_to_drain(load, setting):
    rendered = Rendered(config=setting)
    drain_s = load(rendered).drain_timeout_s
    delay_s = int(rendered.container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert drain_s == float(next(iter(setting.values()), 600))
    assert delay_s + drain_s < rendered.pod["spec"]["terminationGracePeriodSeconds"] < drain_s + 60


def test_large_numbers_and_prices_reach_the_proxy_unchanged(load):
    given = {"max_buffered_bytes": 2**33, "prices": {"*": {"input": 0.0000006, "output": 2.5}}}
    settings = load(Rendered(config=given))
    assert (settings.max_buffered_bytes, f"{settings.prices['*'].input:f}") == (2**33, "0.0000006")


@pytest.mark.parametrize(("claim", "kind"), [("", "StatefulSet"), ("shared", "Deployment")])
def test_the_usage_file_is_on_a_lasting_volume(load, claim, kind):
    rendered = Rendered(usage={"enabled": True, "existingClaim": claim})
    file = load(rendered).usage_file
    (mount,) = [each for each in rendered.container["volumeMounts"] if each["mountPath"] == str(file.parent)]
    own = [each["metadata"] for each in rendered.one(kind)["spec"].get("volumeClaimTemplates", [])]
    shared = [each for each in rendered.pod["spec"]["volumes"] if "persistentVolumeClaim" in each]
    assert [each["name"] for each in own + shared] == [mount["name"]]
    assert file.name == "usage-pdproxy-1.jsonl"


@pytest.mark.parametrize(
    ("values", "requires"),
    [
        ({}, False),
        (ROUTE | {"allowAnonymous": True}, False),
        (ROUTE | {"existingSecret": "keys"}, True),
        ({"service": {"type": "NodePort"}, "config": {"API-Keys": ["sha256:" + "0" * 64]}}, True),
    ],
)
def test_published_proxies_require_keys_unless_asked_not_to(values, requires):
    assert (
        {"name": "PDPROXY_REQUIRE_KEYS", "value": "true"} in Rendered(**values).container["env"]
    ) == requires


def test_the_bundled_redis_keeps_its_data_through_a_restart():
    rendered = Rendered()
    pod = rendered.one("Deployment", suffix="-redis")["spec"]["template"]["spec"]
    claim = rendered.one("PersistentVolumeClaim", suffix="-redis")["metadata"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["name"]
    assert container["volumeMounts"] == [
        {"name": volume["name"], "mountPath": "/data"}
    ]  # The image's folder.
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    flags = container["args"]
    with RedisServer(
        *(f'{flag[2:]} "{value}"' for flag, value in zip(flags[::2], flags[1::2], strict=True))
    ) as redis:
        redis.client.set("response", "kept")
        redis.kill()
        redis.start()
        assert redis.client.get("response") == b"kept"
    assert not Rendered(redis={"persistence": {"enabled": False}}).all("PersistentVolumeClaim")


def test_secrets_are_only_referred_to(load):
    rendered = Rendered(existingSecret="keys", redis={"bundled": False, "urlSecret": {"name": "redis"}})
    assert rendered.container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    variables = {each["name"]: each["valueFrom"] for each in rendered.container["env"]}
    assert variables["PDPROXY_REDIS_URL"] == {"secretKeyRef": {"name": "redis", "key": "url"}}
    assert load(rendered).redis_url is None
    assert not [each for each in rendered.objects if "redis" in each["metadata"]["name"]]


def test_the_account_may_watch_just_the_namespaces_that_the_pools_name(load):
    def granted(**settings):
        rendered = Rendered(config=settings)
        load(rendered)
        return {each["metadata"].get("namespace", "*") for each in rendered.all("Role", "ClusterRole")}

    selectors = {"prefill_selector": "a=p", "decode_selector": "a=d"}
    assert granted() == {"llm"}
    assert granted(kubernetes_namespace="*") == {"*"}
    assert granted(pools={"a": selectors, "b": selectors | {"kubernetes_namespace": "gpu"}}) == {"llm", "gpu"}
    assert granted(unsplit=["dns+http://engines:8000"]) == set()


@pytest.mark.parametrize(("saturation", "factor"), [(0.175, 0.5), (0.4, 1), (0.69, 1), (1.4, 2)])
def test_prometheus_turns_saturation_into_the_factor_to_scale_by(tmp_path, saturation, factor):
    (trigger,) = Rendered(**EVERYTHING).one("ScaledObject", suffix="-decode")["spec"]["triggers"]
    labels = 'namespace="llm", service="pdproxy-admin", pool="default"'
    readings = {
        'role="decode", pod="a"': saturation,
        'role="decode", pod="b"': saturation,
        'role="prefill"': 9,
    }
    series = [
        {"series": f"pdproxy_saturation_ratio{{{labels}, {own}}}", "values": f"{value}x10"}
        for own, value in readings.items()
    ]
    query = f"round({trigger['metadata']['query']}, 0.01)"
    check = {"expr": query, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": factor}]}
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": tests}))
    promtool = shutil.which("promtool", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yaml"], check=True)
    assert (trigger["metricType"], trigger["metadata"]["threshold"]) == ("Value", "1")


def test_the_alerts_and_the_dashboard_arrive_whole():
    rendered = Rendered(**EVERYTHING)
    alerts = yaml.safe_load((recipes.CONFIG / "alerts.yaml").read_text())
    dashboard = json.loads((recipes.CONFIG / "grafana-dashboard.json").read_text())
    assert rendered.one("PrometheusRule")["spec"] == alerts
    assert json.loads(rendered.one("ConfigMap", suffix="-dashboard")["data"]["pdproxy.json"]) == dashboard


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        (IMAGE | {"replicaCount": 3}, "replicaCount"),
        ({"redis": {"bundled": False}}, "exactly one Redis"),
        ({"redis": {"url": "redis://elsewhere"}}, "exactly one Redis"),
        ({"redis": {"bundled": False, "url": "redis://:secret@elsewhere"}}, "Put the URL in a Secret"),
        ({"config": {"usage-file": "/tmp/usage"}}, "sets config.usage_file itself"),
        ({"route": {"enabled": True}, "existingSecret": "keys"}, "Set route.parentRefs"),
        (ROUTE, "without keys"),
        (ROUTE | {"config": {"api_keys": []}}, "without keys"),
        ({"service": {"type": "LoadBalancer"}}, "without keys"),
        ({"autoscaling": {"enabled": True}}, "Set autoscaling.prometheusUrl"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(values, message):
    with pytest.raises(ValueError, match=message):
        Rendered(**values)
