"""llama.cpp: prefill saves its slot to a file in a folder that both servers share, and decode restores it."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Ask, Facts, Leg, Peer, Request, SlotHandshake, Tokens, one_token, unstreamed
from pdproxy.engines.tokens import count_messages, given_ids, read_ids


class Llamacpp(SlotHandshake):
    facts_path = "/props"
    vitals_paths = ("/slots",)
    honours_cache_salt = False

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        return Leg(request.api.path, body.edited({"id_slot": peer.slot}))

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        # A client's `n_predict` would override the API's own limit.
        return self.leg(request, prefill, one_token(request.api, request.body, {"n_predict": 1}))

    def save_leg(self, prefill: Peer, decode: Peer) -> Leg:
        return Leg(f"/slots/{prefill.slot}?action=save", _file_for(decode))

    def restore_leg(self, prefill: Peer, decode: Peer) -> Leg:
        return Leg(f"/slots/{decode.slot}?action=restore", _file_for(decode))

    def is_intact(self, saved: Any, restored: Any) -> bool:
        written = count(saved, "n_saved"), count(saved, "n_written")
        return all(written) and written == (count(restored, "n_restored"), count(restored, "n_read"))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg:
        return self.whole_leg(request, decode)

    def uncached(self, request: Request) -> Request:
        return request._replace(body=request.body.edited({"cache_prompt": False}))

    def can_split(self, api: Api, body: Body) -> bool:
        if api.name == "messages":  # It ignores `id_slot`, so there is no telling which slot to save.
            return False
        reads_its_slot = body.get("cache_prompt") is not False
        return super().can_split(api, body) and reads_its_slot and (body.integer("n_cmpl") or 1) == 1

    async def tokenize(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        api, body = request.api, request.body
        text: Any
        if api.name == "chat":
            rendered = await ask(Leg("/apply-template", unstreamed(body)))
            text = rendered.get("prompt") if isinstance(rendered, dict) else None
        elif api.name == "completions":
            text = body.raw("prompt") or b""
            if not text.startswith(b'"'):
                return given_ids(body, "prompt")
        else:
            return await count_messages(body, ask) if api.name == "messages" else None
        query = {"content": text, "add_special": body.get("add_special_tokens") is not False}
        return read_ids(await ask(Leg("/tokenize", Body({}).edited(query))), "tokens") if text else None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        props = loads(raw)
        slots = count(props, "total_slots")
        slot_tokens = count(props.get("default_generation_settings"), "n_ctx")
        capacity_tokens = slots * slot_tokens if slots and slot_tokens else None
        return Facts(capacity_tokens=capacity_tokens, slots=slots, context_tokens=slot_tokens)


def _file_for(decode: Peer) -> Body:
    """The engine cannot delete a file, so each decode slot has one, guarded by the slot's booking."""
    server = xxh3_64_hexdigest(decode.url.encode())
    return Body({}).edited({"filename": f"pdproxy-{server}-{decode.slot}.bin"})
