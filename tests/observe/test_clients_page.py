"""The example in docs/clients.md, run as it stands."""

import asyncio
import re
from pathlib import Path

from tests.support.rig import Rig

PAGE = Path(__file__).parents[2] / "docs/clients.md"


async def test_the_sdks_example_is_one_session(monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    monkeypatch.setenv("PROXY_KEY", "a-key")
    async with Rig(prefills=2, sim={"model": "coder"}, api_keys=["a-key"]) as rig:
        await asyncio.to_thread(exec, example.replace("http://proxy:8000", rig.url), {})
        await rig.report()
        first, second = rig.reports
        assert (first.route, second.route) == ("/v1/chat/completions", "/v1/messages")
        assert (second.placement, second.prefill) == ("session", first.prefill)
