"""What is particular to SGLang."""

from tests.handshakes.rigs import request, rig_for
from tests.sim.legs import RESPONSES
from tests.support.rig import until
from tests.support.wire import event


async def test_prefills_400_wins_over_a_decode_stream_that_calls_it_a_server_error(tmp_path):
    async with rig_for("sglang", tmp_path, sim={"max_model_len": 50}) as rig:
        failed = {"status": "failed", "error": {"code": "server_error", "message": "too long"}}
        rig.decode.inject("raw", chunks=[event({"type": "response.failed", "response": failed})])
        hold = rig.prefill.inject("hold")
        client = rig.start(RESPONSES, request(RESPONSES, stream=True))
        await until(lambda: rig.decode.requests and not rig.decode.open_requests)
        hold.release.set()
        assert (await client).status == 400
        assert not (await rig.report()).retries
