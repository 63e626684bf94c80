from time import monotonic

from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until


async def test_a_proxy_without_engines_stays_reachable_until_it_drains():
    rig = Rig(prefills=0, decodes=0, start_empty=True, outage_wait_s=0.01)
    rig.wait_until_ready = False
    async with rig:
        await until(lambda: rig.app.clients.accepting)
        assert [(await rig.get(path)).status for path in ("/ready/proxy", "/ready")] == [200, 503]
        refused = await rig.post(CHAT, body_for(CHAT))
        assert (refused.status, "Retry-After" in refused.headers) == (503, True)
        rig.app.clients.drain.began_at = monotonic()
        assert [(await rig.get(path)).status for path in ("/ready/proxy", "/health")] == [503, 200]
