"""Compressed bodies are served, and cost nothing unless their request was let in."""

import gzip
import json
import random
import zlib

import pytest
import zstandard

from pdproxy.apis.errors import Refusal
from pdproxy.front import compression
from pdsim.engine import expected_text
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig

ENCODERS = {
    "gzip": gzip.compress,
    "GZip": gzip.compress,
    "deflate": zlib.compress,
    "Deflate": lambda raw: zlib.compress(raw, wbits=-15),
    "zstd": zstandard.compress,
    "identity": bytes,
}
BODY = body_for(CHAT, "A river. " * 100)


async def test_every_encoding_is_served_and_any_other_is_named():
    raw = json.dumps(BODY).encode()
    async with Rig() as rig:
        for name, encode in ENCODERS.items():
            answer = await rig.post(CHAT, encode(raw), {"Content-Encoding": name})
            assert answer.text == expected_text(CHAT, BODY)
        refused = await rig.post(CHAT, raw, {"Content-Encoding": "br"})
        assert (refused.status, "'br'" in refused.json["error"]["message"]) == (415, True)
        assert (await rig.post(CHAT, raw, {"Content-Encoding": "zstd"})).status == 400


@pytest.mark.parametrize("name", ["gzip", "zstd"])
async def test_decompression_stops_at_the_limit_and_never_starts_without_a_key(name, monkeypatch):
    made, decompress = [], compression.decompress

    def counted(raw, encoding):
        for piece in decompress(raw, encoding):
            made.append(len(piece))
            yield piece

    monkeypatch.setattr(compression, "decompress", counted)
    raw, headers = ENCODERS[name](b" " * 20_000_000), {"Content-Encoding": name}
    async with Rig(api_keys="key", max_body_bytes=1_000_000) as rig:
        assert ((await rig.post(CHAT, raw, headers)).status, made) == (401, [])
        assert (await rig.post(CHAT, raw, headers | {"x-api-key": "key"})).status == 413
    assert 1_000_000 < sum(made) < 2_000_000


@pytest.mark.parametrize("name", ["gzip", "deflate", "Deflate", "zstd"])
def test_a_body_of_any_size_comes_out_whole_and_a_cut_one_does_not(name, monkeypatch):
    monkeypatch.setattr(compression, "_PIECE_BYTES", 64)
    rng = random.Random(name)
    for _ in range(50):
        raw = b"".join(rng.randbytes(rng.randrange(1, 9)) * rng.randrange(1, 60) for _ in range(9))
        packed = ENCODERS[name](raw)
        assert b"".join(compression.decompress(packed, name)) == raw
        try:
            cut = b"".join(compression.decompress(packed[:-3], name))
        except Refusal:
            continue
        assert cut != raw and raw.startswith(cut)  # It is then no JSON object either.
