"""Keeps a request to its tenant's part of the engines' caches. No I/O."""

import hashlib
import re

from stringzilla import contains

from pdproxy.apis import Api
from pdproxy.apis.body import Body, Edits
from pdproxy.apis.errors import Refusal
from pdproxy.tenants.settings import Cache

MAX_MEDIA_IDS = 4096
# Inside a JSON string every quote is escaped, so this matches only a key, however its letters are spelled.
_MEDIA_ID = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"\s*:\s*"')
_MEDIA_ID_HINTS = (b'"uuid"', b"\\u006", b"\\u0075")


def isolating_edits(cache: Cache, api: Api, body: Body) -> Edits:
    """Every request gets a salt, so that no client can choose another tenant's. Its own is mixed in.

    vLLM also caches images and other media, under the `uuid` that a client gives them and without the salt.
    """
    salt = hashlib.sha256(ascii((*cache, body.raw("cache_salt"))).encode()).hexdigest()[:32]
    edits: dict[str, str | bytes] = {"cache_salt": salt}
    # The Messages API has no such id, and there a key of that name is a tool's argument.
    field = api.turns_field if api.name != "messages" else None
    if field and (turns := body.raw(field)) and any(contains(turns, hint) for hint in _MEDIA_ID_HINTS):
        edits[field], count = _MEDIA_ID.subn(b'"uuid":"%b-' % salt.encode(), turns, MAX_MEDIA_IDS + 1)
        if count > MAX_MEDIA_IDS:
            raise Refusal(400, "too_many_items", f"At most {MAX_MEDIA_IDS:,} media may have a `uuid`.")
    return edits
