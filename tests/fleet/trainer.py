"""What a trainer sends straight to a simulated engine."""

from pdsim.engine import expected_text
from tests.sim.legs import TOKEN_IDS, post
from tests.support.rig import Rig

ROLLOUTS = {"vllm": TOKEN_IDS, "sglang": "/generate"}
SIM = {"dev_mode": True, "scale_out": True, "admin_api_key": "trainer"}


def trained_fleet(engine, prefills=1, decodes=1, sim=None, **settings):
    return Rig(engine, prefills, decodes, SIM | (sim or {}), disaggregate="always", **settings)


def written_by(weights, path, body):
    return expected_text(path, body, weights=weights)


async def _tell(engines, to_vllm, to_sglang, statuses=(200,)):
    for engine in engines:
        calls = to_sglang if type(engine.dialect).__name__ == "Sglang" else to_vllm
        for path, body in calls.items():
            answer = await post(engine, path, body, headers={"Authorization": "Bearer trainer"})
            assert answer.status in statuses


async def pause(*engines, keep=True):
    modes = ("keep", "in_place") if keep else ("abort", "abort")
    await _tell(engines, {f"/pause?mode={modes[0]}": None}, {"/pause_generation": {"mode": modes[1]}})


async def resume(*engines):
    await _tell(engines, {"/resume": None}, {"/continue_generation": {}})


async def abort(*engines):
    await _tell(engines, {"/abort_requests": {}}, {"/abort_request": {"abort_all": True}})


async def flush(*engines):
    """An engine refuses while it has requests."""
    await _tell(engines, {"/reset_prefix_cache": None}, {"/flush_cache": None}, (200, 400))


async def load(version, *engines, flushed=True, path="next"):
    from_disk = {
        "/update_weights_from_disk": {"model_path": path, "weight_version": version, "flush_cache": False}
    }
    await _tell(engines, {"/update_weight_version": {"new_version": version}}, from_disk)
    if flushed:
        await flush(*engines)
