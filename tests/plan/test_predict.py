"""A prediction from a recording that shows only what clients saw. The simulator stands in for the fleet."""

import json
import random
from dataclasses import replace

import pytest

from pdproxy.billing.trace import Entry
from pdproxy.commands.text import duration
from pdproxy.routing.prompts import fingerprints
from pdsim import cli
from pdsim.model.scenario import Hardware, Scenario
from pdsim.plan.profiles import Profile, read_profile
from pdsim.plan.search import Layout, Roles
from pdsim.predict.calibration import Model
from pdsim.predict.playback import Playback, figures
from pdsim.predict.report import Report
from tests.plan.test_plan import write_trace

FLEET = Scenario(
    prefills=(Hardware(4000, 90_000),) * 3,
    decodes=(Hardware(4000, 900_000, 0.03, 0.001),) * 2,
    batch_tokens=8192,
    page_tokens=64,
)


def conversations():
    rng = random.Random(1)
    for number in range(24):
        at, text = rng.uniform(0, 200), b""
        for turn in range(6):
            text += rng.randbytes(rng.randrange(500, 6000) if turn else rng.randrange(10_000, 90_000))
            entry = Entry(pdproxy_trace=1, arrived_at=at, input_tokens=len(text) // 4, session=str(number))
            entry.size_bytes, entry.blocks = len(text), fingerprints(b"", text)
            entry.output_tokens, entry.ttft_s, entry.duration_s = rng.randrange(20, 200), 1, 2
            entry.old_router, at = {"prefill": 3, "decode": 2}, at + 40
            yield entry


def recording(policy):
    entries = sorted(conversations(), key=lambda entry: entry.arrived_at)
    for entry, served in zip(entries, Playback(entries).play(policy, FLEET, seed=7), strict=True):
        entry.ttft_s, entry.duration_s, entry.cached_tokens = (
            served.ttft_s,
            served.duration_s,
            served.cached_tokens,
        )
    return entries


@pytest.fixture
def predict(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pdsim.predict.calibration.SEEDS", (1,))
    monkeypatch.setattr("pdsim.predict.command.USUAL_POLICIES", ("sticky", "round-robin"))

    def run(entries, *words, plots=False):
        monkeypatch.setattr("pdsim.predict.command.can_plot", lambda: plots)
        status = cli.main(
            ["predict", str(write_trace(tmp_path / "t", entries)), "--out", str(tmp_path), *words]
        )
        report = json.loads(file.read_text()) if (file := tmp_path / "report.json").exists() else None
        return status, "".join(capsys.readouterr()), report

    return run


@pytest.mark.parametrize("policy", ["sticky", "round-robin"])
def test_it_finds_the_hardware_and_predicts_what_pdproxy_does_on_it(tmp_path, predict, policy):
    entries = recording(policy)
    status, out, report = predict(entries, "--decode-kv-tokens", "900000", plots=policy == "sticky")
    assert status == 0 and out.index("reproduces") < out.index("The traffic") < out.index("each policy")
    assert read_profile(tmp_path / "fitted-prefill.yaml").prefill_tokens_per_s == pytest.approx(
        4000, rel=0.15
    )
    truth = figures(
        Playback(entries).play("pdproxy", replace(FLEET, disaggregate="auto", answer_alike=False), seed=7)
    )
    for name in ("ttft_mean_s", "duration_mean_s", "cache_hits"):
        assert report["predicted"]["pdproxy"][name] == pytest.approx(truth[name], rel=0.25)
    assert report["traffic"]["cache_hits"] <= report["traffic"]["possible_cache_hits"] < 0.9
    assert (tmp_path / "report.png").exists() == (policy == "sticky")


def test_a_recording_that_begins_with_warm_caches_is_not_played_cold(predict):
    entries = [entry for entry in recording("sticky") if entry.arrived_at > 200]
    status, _, report = predict(entries, "--policy", "sticky")
    assert status == 0 and report["reproduced"]["cache_hits"] == pytest.approx(
        report["recorded"]["cache_hits"], abs=0.05
    )


def test_latencies_that_the_model_cannot_explain_give_no_prediction_and_no_profile(tmp_path, predict):
    entries, rng = recording("sticky"), random.Random(1)
    ttfts_s = rng.sample([entry.ttft_s for entry in entries], len(entries))  # Their spread stays the same.
    for entry, ttft_s in zip(entries, ttfts_s, strict=True):
        entry.ttft_s, entry.duration_s = ttft_s, entry.duration_s - entry.ttft_s + ttft_s
    status, out, report = predict(entries, "--policy", "sticky")
    assert (status, report["predicted"], list(tmp_path.glob("*.yaml"))) == (1, {}, [])
    assert "TOO FAR" in out and "nothing is predicted" in out and "pdproxy would" not in out


def test_profiles_that_were_given_are_never_deleted(tmp_path, predict):
    given = tmp_path / "fitted-prefill.yaml"
    given.write_text("gpus: 1\nkv_tokens: 900000\nprefill_tokens_per_s: 90000\nstep_s: 0.001")
    entries = recording("sticky")
    status, _, _ = predict(entries, "--policy", "sticky", "--profile", str(given))
    assert status == 1 and given.exists()
    status, out, _ = predict(entries, "--profile", *[str(given)] * 3)
    assert status == 2 and "prefill's and then decode's" in out


def report_on(playback):
    """One in which every policy does just what was recorded."""
    profile = Profile(name="p", gpus=1, kv_tokens=2000, prefill_tokens_per_s=1, step_s=1)
    model, runs = Model(Layout(Roles(profile, profile), 3, 2), "sticky"), [playback.recorded]
    return Report(playback, model, runs, {"sticky": runs, "pdproxy": runs}, {"smg": runs})


def test_the_possible_hits_cover_the_same_requests_as_the_recorded_ones():
    entries = recording("sticky")
    for entry, hit in zip(entries, Playback(entries).possible_hits, strict=True):
        entry.cached_tokens = hit or None  # Each got all that it could, and first turns reported nothing.
    traffic = report_on(Playback(entries)).traffic()
    assert traffic["cache_hits"] == traffic["possible_cache_hits"]


def test_equal_figures_are_not_given_as_a_change_or_a_range():
    playback = Playback(recording("sticky"))
    text = "\n".join(report_on(playback).lines())
    mean = duration(figures(playback.recorded)["ttft_mean_s"])
    assert f"first token would stay at {mean}." in text and f"pdproxy's mean is {mean}." in text


def test_it_says_what_a_recording_lacks(predict):
    entries = recording("sticky")
    assert "30 streams" in predict(entries[:29])[1]
    for entry in entries:
        entry.old_router = {}
    status, out, _ = predict(entries)
    assert status == 2 and "give --prefills" in out
