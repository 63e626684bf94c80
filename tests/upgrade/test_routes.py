"""Every route that the last release had still answers, when it is called as a client would call it."""

from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

GENERATING = (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/generate")
FORWARDED = ("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/embeddings")
PROBES = ("/liveness", "/readiness")
ADMIN = ("/", "/metrics", "/workers", "/admin/state", "/admin/activity", "/admin/requests")


async def test_the_released_routes_answer():
    async with Rig("sglang") as rig:

        async def ask(method, url, body=None):
            async with rig.http.request(method, url, json=body) as response:
                return response.status, await response.text()

        for path in GENERATING:
            assert (await rig.post(path, body_for(path))).status == 200, path
        for path in (*FORWARDED, f"{MESSAGES}/count_tokens"):
            await rig.post(path, body_for(MESSAGES) | {"prompt": "Hello", "input": "Hello", "tokens": [1]})
            assert any(sent.path == path for each in (rig.prefill, rig.decode) for sent in each.requests), (
                path
            )
        for path in ("/health", "/ready", "/ready/proxy", "/v1/models", "/v1/models/sim", *PROBES):
            assert (await rig.get(path)).status == 200, path
        for path in (*ADMIN, *PROBES):
            assert (await ask("GET", rig.admin_url + path))[0] == 200, path
        for method, url, status, code in (
            ("GET", rig.url + "/absent", 404, "unknown_route"),
            ("GET", rig.url + CHAT, 405, "wrong_method"),
            ("GET", rig.url + "/v1/models/absent", 404, "model_not_found"),
            ("POST", rig.url + CHAT, 400, "invalid_json"),
            ("DELETE", rig.admin_url + "/admin/endpoints?url=http://127.0.0.1:1", 404, "unknown_endpoint"),
        ):
            answer = await ask(method, url)
            assert (answer[0], f'"{code}"' in answer[1]) == (status, True), answer
