"""The alerts, the dashboard and the documented metrics, held to promtool and to what is really exported."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uvloop
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.observe.traffic import CHAT, admin, chat
from tests.support.rig import Rig

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "config/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((ROOT / "config/grafana-dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel.get("targets", ())]
SELECTOR = re.compile(r"\b((?:pdproxy|process)_\w+)(?:\{(.*?)\})?")


def promtool(*arguments, stdin=None):
    program = shutil.which("promtool", path=f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}")
    assert program, "the tests need promtool; `make promtool` installs it"
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def exposition(tmp_path_factory):
    """/metrics after a little of everything."""

    async def scrape():
        trace, key = tmp_path_factory.mktemp("record") / "trace.jsonl", {"x-api-key": "key"}
        settings = {"tenants": {"team": {"keys": ["key"]}}, "disaggregate": "always", "record": trace}
        async with Rig(**settings, store_responses=True, responses_max_bytes=1, cache_tokens=10**6) as rig:
            for engine, fault in (
                (rig.prefill, {"kind": "null_params"}),
                (rig.prefill, {"kind": "misreport", "prompt_tokens": 7}),
                (rig.prefill, {"kind": "misreport", "prompt_tokens": 2**31 - 1}),
                (rig.decode, {"kind": "reset", "after_tokens": 3}),
            ):
                engine.inject(**fault, path=CHAT)
                await rig.post(CHAT, chat(), key)
            await rig.post(CHAT, chat(max_tokens=10**9), key)
            await rig.post(
                "/v1/responses", {"model": "sim", "input": "Hello " * 2000, "max_output_tokens": 4}, key
            )
            await rig.report()
            return await admin(rig, "/metrics")

    return uvloop.run(scrape())


@pytest.fixture(scope="module")
def exported(exposition):
    """The labels of each series, by the sample's name."""
    found = {}
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            found.setdefault(sample.name, []).append(sample.labels)
    return found


def test_the_metrics_follow_prometheus_conventions(exposition):
    assert "pdproxy_ttft_seconds_bucket" in exposition
    promtool("check", "metrics", stdin=exposition)


def test_every_query_names_real_metrics_labels_and_values(exported):
    for query in [rule["expr"] for rule in RULES] + [target["expr"] for target in TARGETS]:
        labels = {"job", "instance"}
        for name, matchers in SELECTOR.findall(query):
            if name.startswith("process_") and sys.platform != "linux":
                continue
            assert name in exported, query
            own = exported[name][0].keys()
            assert set(re.findall(r'(\w+)[=!]~?=?"', matchers)) <= own, query
            for label, value in re.findall(r'(\w+)!?="(.*?)"', matchers):
                assert value in [series[label] for series in exported[name]], query
            labels |= own
        for grouping in re.findall(r"\b(?:by|on) \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query


def test_the_dashboards_queries_are_promql(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m").replace("$pool", ".*") for target in TARGETS]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(TARGETS)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")


def test_every_metric_is_documented(exposition):
    names = set(re.findall(r"^# TYPE pdproxy_(\w+)", exposition, re.MULTILINE))
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert len(names) > 30
    assert {name for name in names if not re.search(rf"`(pdproxy_)?{name}\b", text)} == set()


def latency(name, bound, target):
    """Series in which every request is slower than `bound`, or none is."""
    return {
        f'{name}_seconds_bucket{{le="{bound}"}}': ("0+60x60", "0+0x60"),
        f'{name}_seconds_bucket{{le="100"}}': ("0+60x60", "0+60x60"),
        f'{name}_seconds_bucket{{le="+Inf"}}': ("0+60x60", "0+60x60"),
        f"{name}_target_seconds": (f"{target}x60", f"{target}x60"),
    }


# For each alert, an hour of its series: all well, and not.
STORIES = {
    "Absent": {"build_info": ("1x60", "1x10")},
    "PoolCannotServe": {"pool_can_serve": ("1x60", "0x60")},
    "Errors": {
        'requests_total{status="200"}': ("0+90x60", "0+90x60"),
        'requests_total{status="502"}': ("0+1x60", "0+9x60"),
    },
    "PromptMismatch": {'anomalies_total{kind="prompt_mismatch"}': ("1x60", "_x55 1x5")},
    "JournalFailing": {"journal_failing": ("0x60", "1x60")},
    "ConfigRejected": {"config_rejected": ("1x10 0x49", "1x60")},
    "EndpointDown": {"endpoint_healthy": ("0x60", "0x60"), "endpoint_draining": ("1x60", "0x60")},
    "EndpointsFlapping": {"ejections_total": ("0x50 1x9", "0+1x60")},
    "ConversationsWaiting": {"waiting_conversations": ("0x55 3x4", "3x60")},
    "Saturated": {"saturation_ratio": ("0.5x55 2 0.5x4", "1x60")},
    "SlowFirstToken": latency("ttft", 5, 5),
    "SlowTokens": latency("tpot", 0.05, 0.05),
    "NotSplitting": {"fallbacks_total": ("0+1x60", "0+50x60"), "placements_total": ("0+99x60", "0+99x60")},
    "CacheMisses": {
        'reported_tokens_total{kind="cached"}': ("0+9000x60", "0+0x60"),
        'predicted_tokens_total{kind="cached"}': ("0+9900x60", "0+9900x60"),
    },
    "ResponsesNotStored": {'anomalies_total{kind="not_stored"}': ("1x60", "0+1x60")},
    "ImpossibleUsage": {'anomalies_total{kind="impossible_usage"}': ("1x60", "_x55 1x5")},
    "LedgerDegraded": {"ledger_degraded": ("0x59 1", "1x60")},
    "LogLinesDropped": {"log_dropped_lines_total": ("5x60", "0+1x60")},
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    assert [f"Pdproxy{name}" for name in STORIES] == [rule["alert"] for rule in RULES]
    names = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in RULES]
    series = {f"pdproxy_{key}": each for story in STORIES.values() for key, each in story.items()}
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "60m"}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": key, "values": each[firing]} for key, each in series.items()],
            "promql_expr_test": [query | {"exp_samples": names if firing else []}],
        }
        for firing in (False, True)
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", tmp_path / "tests.yaml")
