"""Keys, TLS, CORS, and the admin listener's guard."""

import asyncio
import json
import ssl

import pytest
import structlog
import trustme

from tests.sim.legs import CHAT, MESSAGES, body_for
from tests.support.rig import Rig, until


async def test_clients_need_a_key_and_engines_get_only_their_own():
    async with Rig(
        sim={"api_key": "engine-secret"}, api_keys="one, two", engine_api_key="engine-secret"
    ) as rig:
        for headers in (
            {},
            {"Authorization": "Bearer engine-secret"},
            {"x-api-key": "on"},
            {"Authorization": "one"},
        ):
            refused = await rig.post(MESSAGES, body_for(MESSAGES), headers)
            assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")
        assert ((await rig.get("/v1/models")).status, (await rig.get("/health")).status) == (401, 200)
        for headers in (
            {"Authorization": "bearer one"},
            {"x-api-key": "two", "Connection": "x-hop", "x-hop": "1"},
        ):
            assert (await rig.post(MESSAGES, body_for(MESSAGES), headers)).status == 200
        for received in (each for engine in rig.engines for each in (*engine.requests, *engine.probes)):
            assert received.headers["authorization"] == "Bearer engine-secret"
            assert not {"x-api-key", "x-hop"} & {name.lower() for name in received.headers}


async def test_a_wrong_engine_key_is_named_and_never_shown():
    rig = Rig(sim={"api_key": "right"}, engine_api_key="wrong-secret")
    rig.wait_until_ready = False
    with structlog.testing.capture_logs() as logs:
        async with rig:
            await until(lambda: rig.pool.probed)
            assert "401" in rig.state_of(rig.decode)["problem"]
            assert "wrong-secret" not in json.dumps([rig.app.state(), logs], default=str)


async def test_the_log_has_one_line_a_request_without_prompt_key_or_session():
    with structlog.testing.capture_logs() as logs:
        async with Rig() as rig:
            headers = {
                "x-request-id": "r1",
                "x-session-affinity": "private",
                "Authorization": "Bearer private",
            }
            await rig.post(CHAT, body_for(CHAT, "private"), headers)
            await rig.report()
    (line,) = [line for line in logs if line["event"] == "request"]
    assert (line["request_id"], line["status"], line["output_tokens"]) == ("r1", 200, 6)
    assert "private" not in repr(logs)


async def test_tls_on_the_listener_and_to_the_engines(tmp_path):
    authority, server = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    certificate.configure_cert(server)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    rig = Rig(tls_cert_file=tmp_path / "cert.pem", engine_ca_file=tmp_path / "ca.pem")

    async def pipe(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def terminate_tls(reader, writer):
        back = await asyncio.open_connection("127.0.0.1", rig.decode.port)
        await asyncio.gather(pipe(reader, back[1]), pipe(back[0], writer), return_exceptions=True)

    front = await asyncio.start_server(terminate_tls, "127.0.0.1", 0, ssl=server)
    rig.settings["decode"] = f"https://127.0.0.1:{front.sockets[0].getsockname()[1]}"
    async with rig:
        url, trusting = (
            rig.url.replace("http:", "https:") + CHAT,
            ssl.create_default_context(cafile=tmp_path / "ca.pem"),
        )
        async with rig.http.post(url, json=body_for(CHAT, stream=True), ssl=trusting) as response:
            assert (await response.read()).endswith(b"[DONE]\n\n")
    front.close()


@pytest.mark.parametrize(
    ("allowed", "granted"), [([], False), (["https://b.example"], False), (["https://a.example/"], True)]
)
async def test_cors_is_off_unless_set(allowed, granted):
    origin = {"Origin": "https://a.example"}
    async with Rig(cors_origins=allowed) as rig:
        async with rig.http.options(
            rig.url + CHAT, headers=origin | {"Access-Control-Request-Method": "POST"}
        ) as asked:
            assert ("Access-Control-Allow-Origin" in asked.headers) == granted
        answer = await rig.post(CHAT, body_for(CHAT, stream=True), origin)
        assert ("Access-Control-Allow-Origin" in answer.headers) == granted


async def admin_status(rig, path, method="GET", **options):
    async with rig.http.request(method, rig.admin_url + path, **options) as response:
        return response.status


async def test_the_admin_token_guards_everything_but_metrics():
    async with Rig(admin_token="secret") as rig:
        assert await admin_status(rig, "/admin/state") == 401
        assert await admin_status(rig, "/admin/state", headers={"Authorization": "Bearer secret"}) == 200
        assert await admin_status(rig, "/metrics") == 200


async def test_off_loopback_the_admin_routes_need_a_token(monkeypatch):
    monkeypatch.setattr("pdproxy.front.admin.is_loopback", lambda host: False)
    async with Rig() as rig:
        assert (await admin_status(rig, "/admin/state"), await admin_status(rig, "/metrics")) == (403, 200)


async def test_a_web_page_cannot_use_the_admin_routes():
    async with Rig() as rig:
        drain = {"url": rig.decode.url}
        assert (
            await admin_status(
                rig, "/admin/drain", "POST", json=drain, headers={"Origin": "https://a.example"}
            )
            == 403
        )
        assert await admin_status(rig, "/admin/drain", "POST", data=json.dumps(drain)) == 415
        assert await admin_status(rig, "/admin/state", headers={"Host": "rebound.example"}) == 403
        assert not rig.state_of(rig.decode)["draining"]
