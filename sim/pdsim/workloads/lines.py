"""What all trace readers share: a file as numbered lines, and the checks on their fields."""

import gzip
import io
import math
import zlib
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from pdproxy.common.text import file_text
from pdsim.workloads.requests import BLOCK_TOKENS, WorkloadError

Lines = list[tuple[int, str]]
"""The lines that are not blank, each with its number."""
Length = Annotated[int, msgspec.Meta(ge=0, le=2**25)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
BlockSize = Annotated[int, msgspec.Meta(ge=1)]
_Line = TypeVar("_Line")


def read_lines(path: Path) -> Lines:
    try:
        raw = path.read_bytes()
        text = file_text(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
    except (OSError, EOFError, zlib.error) as error:
        raise WorkloadError(f"cannot read {path}: {error}") from error
    except ValueError as error:
        raise WorkloadError(f"{path}, {error}") from None
    lines = [(at, line) for at, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    if not lines:
        raise WorkloadError(f"{path} holds no requests")
    return lines


def parse(path: Path, lines: Lines, shape: type[_Line]) -> list[_Line]:
    decoder, parsed = msgspec.json.Decoder(shape, strict=False), []
    for number, line in lines:
        try:
            parsed.append(decoder.decode(line))
        except msgspec.DecodeError as error:
            raise WorkloadError(f"{path}, line {number}: {error}") from error
    return parsed


def check_blocks(place: str, blocks: int, block_size: int, tokens: int) -> None:
    """Read with the wrong block size, a trace would show cache hits that it does not have, or hide some."""
    if block_size % BLOCK_TOKENS and BLOCK_TOKENS % block_size:
        raise WorkloadError(f"{place}: block_size is {block_size}; it must divide 64 or be a multiple of 64")
    if abs(blocks - tokens / block_size) >= 2:
        likely = 2 ** round(math.log2(max(1, tokens / blocks)))
        raise WorkloadError(
            f"{place}: {blocks:,} block ids of {block_size} tokens do not fit an input_length of {tokens:,}. "
            f'If an id stands for {likely} tokens, say so with "block_size" on each line'
        )
