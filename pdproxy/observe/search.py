"""What an operator can look for among the recent and the open requests."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.flow.record import AccessRecord, session_tag


class Search(Struct, frozen=True):
    """A request matches if it meets every condition that is set."""

    id: str = ""
    """The whole request id."""
    session: str = ""
    """A session's name or digest. Names are not kept, so a name is compared by its tag, a hash of it."""
    session_tag: str = ""
    text: str = ""
    """A session's name, or any part of an id, digest, endpoint, model, tenant, pool, key id, status,
    outcome or cause of a cache miss."""
    text_tag: str = ""
    troubled: bool = False
    open: bool = False

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        """From the query of /admin/requests. Raises a Refusal."""
        if unknown := query.keys() - {"id", "session", "q", "troubled", "open"}:
            message = f"No such parameter: {min(unknown)[:40]}. Use id, session, q, troubled or open."
            raise Refusal(400, "invalid_request", message)
        request_id, session, text = (query.get(name, "").strip() for name in ("id", "session", "q"))
        troubled, is_open = (
            query.get(name, "0").lower() not in ("0", "false") for name in ("troubled", "open")
        )
        return cls(request_id, session, session_tag(session), text, session_tag(text), troubled, is_open)

    def matches(self, request: AccessRecord) -> bool:
        if self.id and request.id != self.id:
            return False
        if self.session and self.session != request.session and self.session_tag != request.session_tag:
            return False
        if (self.troubled and not is_troubled(request)) or (self.open and request.outcome != "open"):
            return False
        return not self.text or self.is_exact(request) or self.text.lower() in _words(request).lower()

    def is_exact(self, request: AccessRecord) -> bool:
        """Whether the text is this request's whole id, or its session's name. These are listed first."""
        return request.id == self.text or request.session_tag == self.text_tag


def is_troubled(request: AccessRecord) -> bool:
    return request.outcome not in ("ok", "open") or bool(request.retries or request.anomalies)


def _words(request: AccessRecord) -> str:
    """Every attempt's endpoints are included, so that an endpoint's name finds the requests it failed."""
    endpoints = "".join([f"\n{each.prefill or ''}\n{each.decode or ''}" for each in request.attempts])
    return (
        f"{request.id}\n{request.session or ''}\n{request.model}\n{request.tenant}\n{request.pool}\n"
        f"{request.status}\n{request.unlisted_model}\n{' '.join(request.misses)}\n"
        f"{request.key_id}\n{request.outcome}\n{request.outcome.replace('_', ' ')}{endpoints}"
    )
