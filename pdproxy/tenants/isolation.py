"""Keeps a request to its tenant's part of the engines' caches. No I/O."""

import hashlib
import re

from stringzilla import contains

from pdproxy.apis import Api
from pdproxy.apis.body import Body, Edits
from pdproxy.apis.errors import Refusal, busy
from pdproxy.fleet.salts import OWNER_LENGTH
from pdproxy.tenants.settings import Cache, TenantSettings

MAX_MEDIA_IDS = 4096
# Inside a JSON string every quote is escaped, so this matches only a key, however its letters are spelled.
_MEDIA_ID = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"\s*:\s*"')
_MEDIA_ID_HINTS = (b'"uuid"', b"\\u006", b"\\u0075")
_HONOUR_THE_SALT = {"vllm", "sglang", "tensorrt_llm"}


def check_engines(makers: set[str], settings: TenantSettings) -> None:
    """Raises a Refusal unless the engines honour the salt. `makers` has each `owned_by` that they list."""
    if "llamacpp" not in makers and (settings.trust_cache_salt or (makers and makers <= _HONOUR_THE_SALT)):
        return
    message = (
        "This model's engine is not known to keep tenants' cached prompts apart. The operator must give each "
        "a pool of its own, let them share a cache with `cache_salt: false`, or set `trust_cache_salt`."
    )
    if not makers:  # It may not have answered yet.
        raise busy(503, "cache_not_isolated", message)
    raise Refusal(500, "cache_not_isolated", message, headers={"X-Should-Retry": "false"})


def isolating_edits(cache: Cache, api: Api, body: Body) -> Edits:
    """Every request gets a salt, so that no client can choose another tenant's. Its own is added to that.

    vLLM also caches images and other media, under the `uuid` that a client gives them and without the salt.
    """
    salt = _digest(cache, None)
    if own := body.raw("cache_salt"):
        salt += _digest(cache, own)
    edits: dict[str, str | bytes] = {"cache_salt": salt}
    # The Messages API has no such id, and there a key of that name is a tool's argument.
    field = api.turns_field if api.name != "messages" else None
    if field and (turns := body.raw(field)) and any(contains(turns, hint) for hint in _MEDIA_ID_HINTS):
        edits[field], count = _MEDIA_ID.subn(b'"uuid":"%b-' % salt.encode(), turns, MAX_MEDIA_IDS + 1)
        if count > MAX_MEDIA_IDS:
            raise Refusal(400, "too_many_items", f"At most {MAX_MEDIA_IDS:,} media may have a `uuid`.")
    return edits


def _digest(cache: Cache, own: bytes | None) -> str:
    return hashlib.sha256(ascii((*cache, own)).encode()).hexdigest()[:OWNER_LENGTH]
