"""Profiles, the search and the fit."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from pdproxy.billing.trace import Entry
from pdsim import cli
from pdsim.model.fleets import FLEETS
from pdsim.plan.profiles import PlanError, Profile, read_profile
from pdsim.plan.search import Layout, Roles, Search, choices_of_roles
from pdsim.workloads import BUILT_IN

PROFILES = Path(__file__).parents[2] / "config/profiles"
SMALL = "gpus: 1\nprefill_tokens_per_s: 2000\nkv_tokens: 20000\nstep_s: 0.02\nstep_per_request_s: 0.01\n"


def write(file, text):
    file.write_text(text, encoding="utf-8")
    return file


def write_trace(file, entries):
    file.write_bytes(msgspec.json.Encoder().encode_lines(entries))
    return file


def steady(file, input_tokens, output_tokens, gap_s=1):
    lengths = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    rng = random.Random(1)
    times = [rng.uniform(0, 60 * gap_s) for _ in range(60)]
    return write_trace(file, [Entry(pdproxy_trace=1, arrived_at=at, **lengths) for at in times])


@pytest.fixture
def plan(capsys):
    def run(*words):
        status = cli.main(["plan", "--jobs", "1", *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_the_examples_give_the_published_figures():
    kimi, fp8, int4 = (
        read_profile(PROFILES / f"{n}.yaml") for n in ("kimi-k2.6-kv-fp8", "glm-5.2-fp8", "glm-5.2-int4")
    )
    assert 64 / (kimi.step_s + 64 * kimi.step_per_request_s) == pytest.approx(2192, abs=1)
    assert (fp8.step_s + fp8.step_per_request_s) / (int4.step_s + int4.step_per_request_s) == pytest.approx(
        1.55
    )
    for profile in map(read_profile, PROFILES.iterdir()):
        assert profile.source and set(profile.assumed) < set(Profile.model_fields)


def test_only_profiles_of_one_model_and_kv_format_pair():
    glm, kimi = ([read_profile(path) for path in PROFILES.glob(name)] for name in ("glm*", "kimi*"))
    assert (len(choices_of_roles(glm, 16)), len(choices_of_roles(kimi, 16))) == (6, 4)
    assert [roles.prefill for roles in choices_of_roles(glm, 15)] == [None, None]
    with pytest.raises(PlanError, match="several models"):
        choices_of_roles(glm + kimi, 16)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_as_people_write_it(tmp_path, encoding):
    text = "# Café\r\nversion: '1'\r\nGPUs:\xa08\r\nprefill-tokens-per-s: 10,160\r\n"
    text += "kv_tokens:\t1.37e6\r\nstep_s: 2e-2\r\n"
    text += "speculative_tokens: 2\r\nspeculative_acceptance: 50%\r\nmodel: 5.2\r\nsource:\r\n"
    (file := tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    profile = read_profile(file)
    assert (profile.name, profile.prefill_tokens_per_s, profile.kv_tokens) == ("mine", 10160, 1370000)
    assert (profile.step_s, profile.for_decode().tokens_per_step) == (0.02, 1.75)
    file.write_bytes(text.encode("cp1252"))
    with pytest.raises(PlanError, match=r"line 1: .* save the file as UTF-8"):
        read_profile(file)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("step_s: 0.02", "step_s: 20", "in seconds"),
        ("step_s: 0.02", "step_s: 0,020", "step_s"),
        ("kv_tokens: 20000", "kv_tokens: 686.000", "kv_tokens"),
        ("kv_tokens", "kv_token", "Did you mean `kv_tokens`"),
        ("gpus: 1", "", "gpus: it is missing"),
        ("gpus: 1", "gpus: 1\nGPUs: 2", "set twice"),
        ("gpus: 1", "gpus: 1\nversion: 2", "reads version 1"),
        ("gpus: 1", "gpus: 1\nspeculative_acceptance: 0.7", "set both"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, old, new, complaint):
    with pytest.raises(PlanError, match=complaint):
        read_profile(write(tmp_path / "p.yaml", SMALL.replace(old, new)))


@pytest.mark.parametrize(("lengths", "splits"), [((4000, 20), (4, 5)), ((100, 400), (1,))])
def test_the_split_follows_the_traffic(tmp_path, plan, lengths, splits):
    words = (
        steady(tmp_path / "t", *lengths),
        "--gpus",
        6,
        "--profile",
        write(tmp_path / "p", SMALL),
        "--json",
    )
    layouts = json.loads(plan(*words)[1])["layouts"]
    assert next(layout["prefills"] for layout in layouts if layout["prefills"]) in splits
    assert 0 in [layout["prefills"] for layout in layouts]
    assert layouts[0]["headroom"] == pytest.approx(layouts[0]["capacity"] - 1)
    everything = json.loads(plan(*words, "--exhaustive")[1])["layouts"]
    assert len(everything) == 6 > len(layouts)
    assert everything[0]["prefills"] == layouts[0]["prefills"]


def test_it_says_which_servers_should_change_role_and_when_not_to_split(tmp_path, plan):
    profile = write(tmp_path / "p", SMALL + "engine: sglang\n")
    _, out, _ = plan(steady(tmp_path / "t", 100, 100), "--gpus", 4, "--profile", profile, "--prefills", 3)
    assert "make 2 prefill servers decode" in out
    assert "Best: 4 unsplit" in out and "Split only for smoother streams" in out


def test_each_role_gets_the_profile_that_suits_it(tmp_path, plan):
    reader = write(tmp_path / "reader", SMALL.replace("2000\n", "8000\n").replace("0.02", "0.04"))
    writer = write(tmp_path / "writer", SMALL.replace("0.01", "0.002"))
    trace, plot = steady(tmp_path / "t", 3000, 30, gap_s=1), tmp_path / "plan.svg"
    status, out, _ = plan(trace, "--gpus", 2, "--profile", reader, writer, "--plot", plot)
    assert status == 0
    assert "Best: 1 prefill (reader) and 1 decode (writer)" in out and "can grow by" in out
    assert "reader prefill, writer decode" in plot.read_text()


def test_too_few_gpus_or_an_impossible_target_fail(tmp_path, plan):
    words = (
        steady(tmp_path / "t", 4000, 20),
        "--gpus",
        2,
        "--profile",
        write(tmp_path / "p", SMALL),
    )
    status, out, _ = plan(*words)
    assert (status, "too little" in out) == (1, True)
    status, out, _ = plan(*words, "--ttft-target", 0.1)
    assert (status, "No layout meets the targets" in out) == (1, True)


def test_a_recording_of_several_models_needs_a_choice(tmp_path, plan):
    entries = [Entry(pdproxy_trace=1, arrived_at=0, input_tokens=1, model=model) for model in "aab"]
    status, _, error = plan(write_trace(tmp_path / "t", entries), "--fit", tmp_path / "p", "--gpus", 1)
    assert (status, "--model: a (2 requests), b (1 requests)" in error) == (2, True)


def measured_on_known_hardware():
    """5,000 tokens/s after 30 ms; 20 ms a step and 2 ms for each request. Some decode in threes."""
    rng = random.Random(1)
    for number in range(60):
        tokens, crowd = rng.randrange(500, 4000), 1 + 2 * (number % 2)
        prefill_s = (0.03 + tokens / 5000 + tokens / 1e6) * rng.uniform(0.98, 1.02) + 3 * (number == 7)
        ttft_s = prefill_s + tokens / 50_000 + tokens / 1e6 + 0.02
        for twin in range(crowd):
            entry = Entry(pdproxy_trace=1, arrived_at=20 * number, input_tokens=tokens, output_tokens=101)
            entry.prefill, entry.decode, entry.kv_tokens, entry.plain = f"p{twin}", "d", 50_000, True
            entry.prefill_s, entry.ttft_s = prefill_s, ttft_s
            entry.duration_s = ttft_s + 100 * (0.02 + 0.002 * crowd)
            yield entry


def test_a_fit_finds_the_hardware_and_a_check_shows_a_wrong_profile(tmp_path, plan):
    trace, file = write_trace(tmp_path / "t", list(measured_on_known_hardware())), tmp_path / "fitted.yaml"
    assert plan(trace, "--fit", file, "--gpus", 2)[0] == 0
    fitted = read_profile(file)
    assert fitted.prefill_tokens_per_s == pytest.approx(5000, rel=0.02)
    assert fitted.transfer_tokens_per_s == pytest.approx(50_000, rel=0.02)
    assert fitted.prefill_step_s == pytest.approx(0.03, rel=0.2)
    assert (fitted.step_s, fitted.step_per_request_s, fitted.kv_tokens) == (0.02, 0.002, 50_000)

    def median_error(profile):
        return int(plan(trace, "--check", "--profile", profile)[1].partition("off by ")[2].partition("%")[0])

    assert median_error(file) <= 5
    assert median_error(write(tmp_path / "slow", SMALL)) > 50


def queued_in_decode():
    """The same hardware, but decode runs only four requests, and is given bursts of sixteen."""
    rng = random.Random(1)
    for burst in range(6):
        free_at = [0.0] * 4
        for number in range(16):
            tokens, at = rng.randrange(500, 1500), 200 * burst + 0.4 * number
            prefill_s = 0.03 + tokens / 5000 + tokens / 1e6
            ttft_s = max(at + prefill_s, min(free_at)) + tokens / 50_000 + tokens / 1e6 + 0.02 - at
            entry = Entry(pdproxy_trace=1, arrived_at=at, input_tokens=tokens, output_tokens=1001)
            entry.prefill, entry.decode, entry.kv_tokens, entry.plain = "p", "d", 500_000, True
            entry.prefill_s, entry.ttft_s, entry.duration_s = prefill_s, ttft_s, ttft_s + 1000 * 0.02
            free_at[free_at.index(min(free_at))] = at + entry.duration_s
            yield entry


def test_a_queue_in_decode_is_fitted_as_a_batch_limit_and_not_as_a_slow_transfer(tmp_path, plan):
    trace, file = write_trace(tmp_path / "t", list(queued_in_decode())), tmp_path / "fitted.yaml"
    assert plan(trace, "--fit", file, "--gpus", 1)[0] == 0
    fitted = read_profile(file)
    assert (fitted.max_requests, fitted.transfer_tokens_per_s) == (4, pytest.approx(50_000, rel=0.05))


def test_a_fit_that_does_not_reproduce_its_recording_is_not_written(tmp_path, plan):
    entries = list(measured_on_known_hardware())
    for entry in entries:  # A wait that nothing in the recording explains.
        entry.ttft_s, entry.duration_s = entry.ttft_s + 9, entry.duration_s + 9
    status, out, error = plan(write_trace(tmp_path / "t", entries), "--fit", tmp_path / "p", "--gpus", 1)
    assert (status, "does not reproduce" in error, (tmp_path / "p").exists()) == (1, True, False)
    assert "- transfer_tokens_per_s" in out


@pytest.mark.parametrize("flag", ["--profile", "--fleet"])
def test_policies_can_be_compared_on_a_profile(tmp_path, flag):
    trace, results = steady(tmp_path / "t", 2000, 2, gap_s=20), tmp_path / "results.json"
    words = ["run", trace, flag, write(tmp_path / "mine.yaml", SMALL), "--policies", "sticky", "--load", 1]
    assert cli.main([*map(str, words), "--json", str(results)]) == 0
    assert 1 < float(re.search(r'"ttft_p50_s": ([\d.]+)', results.read_text())[1]) < 1.1


def test_a_fit_says_what_the_recording_lacks(tmp_path, plan):
    trace = write_trace(tmp_path / "t", list(measured_on_known_hardware())[:3])
    status, _, error = plan(trace, "--fit", tmp_path / "p", "--gpus", 1)
    assert (status, "needs 8 requests, and only 3" in error) == (2, True)


def test_a_profile_describes_the_same_servers_as_a_named_fleet():
    profile, fleet = read_profile(PROFILES / "wide-ep-glm-5.2.yaml"), FLEETS["wide-ep"]
    scenario = Layout(Roles(profile, profile), 2, 2).scenario(fleet)
    assert scenario == replace(fleet, decodes=(replace(fleet.decodes[0], kv_tokens=261_000),) * 2)
    (unsplit,) = Layout(Roles(None, profile), 0, 1).scenario(fleet).decodes
    assert unsplit.cache_tokens == 2_190_000
    assert not profile.pairs_with(read_profile(PROFILES / "glm-5.2-fp8.yaml"))


def test_a_host_cache_raises_the_planned_capacity(plan, tmp_path):
    def capacity(more):
        text = (
            "gpus: 1\nprefill_tokens_per_s: 10000\nkv_tokens: 200000\nstep_s: 0.01\nEngine: SGLang\n" + more
        )
        profile = write(tmp_path / "profile.yaml", text)
        _, out, _ = plan("agents", "--gpus", 1, "--minutes", 12, "--profile", profile, "--json")
        return json.loads(out)["layouts"][0]["capacity"]

    assert capacity("host_tokens: 2,000,000") > 1.3 * capacity("")


def test_conversations_that_admission_holds_back_do_not_count_as_carried():
    prefill, decode = (read_profile(PROFILES / f"glm-5.2-{name}.yaml") for name in ("fp8", "int4"))
    search = Search(BUILT_IN["agents"], replace(FLEETS["tiered"], duration_s=900, disaggregate="always"), 16)
    result = search.measure(Layout(Roles(prefill, decode), 1, 1), 20)
    assert result.capacity > 0 and result.summary["refused"] <= 0.01
