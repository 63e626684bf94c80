"""A stand-in for the part of Kubernetes' API server that lists and watches pods."""

import asyncio
import json
import ssl

import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.rig import until


def pod(name, engine, *, ready=True, labels=None, annotations=None, **meta):
    notes = {"pdproxy/port": str(engine.port)} | (annotations or {})
    return {
        "metadata": {
            "name": name,
            "labels": {"role": engine.role} | (labels or {}),
            "annotations": notes,
            **meta,
        },
        "status": {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


class ApiServer:
    """Its pages hold one pod each, so that every listing takes several."""

    def __init__(self, folder):
        self.token, self.lists, self.open_watches = "first-token", 0, 0
        self._folder, self._pods, self._events, self._oldest, self._epoch = folder, {}, [], 0, 0

    async def __aenter__(self):
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(self._folder / "ca.crt")
        (self._folder / "namespace").write_text("llm")
        self.rotate(self.token)
        app = web.Application()
        app.router.add_get("/api/v1/namespaces/llm/pods", self._get)
        self._server = TestServer(app)
        await self._server.start_server(ssl=tls)
        self.port = self._server.port
        return self

    async def __aexit__(self, *_):
        self.end_watches()
        await self._server.close()

    def put(self, new):
        name = new["metadata"]["uid"] = new["metadata"]["name"]
        self._record("MODIFIED" if name in self._pods else "ADDED", new)
        self._pods[name] = new

    def delete(self, name):
        self._record("DELETED", self._pods.pop(name))

    def rotate(self, token):
        self.token = token
        (self._folder / "token").write_text(token + "\n")

    def end_watches(self):
        self._epoch += 1

    def compact(self):
        self._oldest = len(self._events)

    def _record(self, kind, subject):
        meta = subject["metadata"] | {"resourceVersion": str(len(self._events) + 1)}
        self._events.append({"type": kind, "object": subject | {"metadata": meta}})

    async def _get(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response({"kind": "Status", "code": 401, "message": "Unauthorized"}, status=401)
        wanted = dict(term.split("=") for term in request.query["labelSelector"].split(",")).items()

        def matches(subject):
            return wanted <= subject["metadata"]["labels"].items()

        if request.query.get("watch"):
            return await self._watch(request, matches)
        found, at = list(filter(matches, self._pods.values())), int(request.query.get("continue", 0))
        self.lists += not at
        meta = {"resourceVersion": str(len(self._events)), "continue": str(at + 1) if found[at + 1 :] else ""}
        return web.json_response({"metadata": meta, "items": found[at : at + 1]})

    async def _watch(self, request, matches):
        response, at, epoch = web.StreamResponse(), int(request.query["resourceVersion"]), self._epoch
        await response.prepare(request)
        if at < self._oldest:
            gone = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}
            await response.write(json.dumps(gone).encode() + b"\n")
            return response
        self.open_watches += 1
        try:
            while True:
                await until(lambda at=at: self._epoch != epoch or self._events[at:], 120)
                if self._epoch != epoch:
                    return response
                event, at = self._events[at], at + 1
                if matches(event["object"]):
                    line = json.dumps(event).encode() + b"\n"
                    await response.write(line[:40])
                    await asyncio.sleep(0)
                    await response.write(line[40:])
        finally:
            self.open_watches -= 1
