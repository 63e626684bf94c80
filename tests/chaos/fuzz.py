"""Coverage-guided fuzzing of the parsers with atheris: `make fuzz`. Arguments go to libFuzzer."""

import asyncio
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pdproxy"]):
    from pdproxy.apis import APIS
    from tests.apis.properties import check_body, check_response, check_stream

from tests.apis.test_stream import FAILED, GOOD, capture

BODY, RESPONSE = len(APIS), len(APIS) + 1


def one_input(data):
    """The first byte picks the parser, and the second where the read is cut."""
    if len(data) < 2:
        return
    target, raw = data[0] % (RESPONSE + 1), data[2:]
    cut = len(raw) * data[1] // 256
    if target == BODY:
        check_body(raw)
    elif target == RESPONSE:
        check_response([raw[:cut], raw[cut:]])
    else:
        check_stream(list(APIS.values())[target], raw, cut)


async def main(corpus):
    for number, path in enumerate(GOOD + FAILED):
        api, response, wire = capture(path)
        request = path.read_bytes().partition(b"\r\n\r\n")[2].partition(b"\nHTTP/")[0]
        for target, raw in ((list(APIS.values()).index(api), wire), (BODY, request), (RESPONSE, response)):
            Path(corpus, f"{number}-{target}").write_bytes(bytes([target, 128]) + raw)
    atheris.Setup([*sys.argv, corpus], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
