"""What an engine computes as part of a prompt, although no prompt field holds it as text. No I/O."""

import binascii
import re
from itertools import islice

from pdproxy.apis.body import Body

TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs")
"""A template may render any text in these."""
MOST_EMBEDDED_TOKENS = 4 * 1024**2

_MAX_TENSORS = 2048
_LEAST_BYTES_PER_TOKEN = 1024
"""In base64, for a model as narrow as 384."""
_TENSOR = re.compile(rb'"(UEsDB[^"]{507})')
"""The start of a `torch.save` file in base64, which is a zip file that begins with the tensor's pickle."""
_NUMBER = rb"(K.|M..|J....)"
_SHAPE = re.compile(rb"QK\x00(?:K\x01)?%b%b[\x86\x87]" % (_NUMBER, _NUMBER), re.DOTALL)
"""In that pickle: the storage, an offset of 0, perhaps a batch of one, and then the tokens and the width."""


def embedded_tokens(body: Body, turns: bytes = b"") -> int:
    """The tokens that are given as tensors: in `prompt_embeds`, or in parts of that type in `turns`."""
    raw = body.raw("prompt_embeds") or (turns if b'"prompt_embeds"' in turns else b"")
    lengths = [_length(found[1]) for found in islice(_TENSOR.finditer(raw), _MAX_TENSORS)]
    tokens = sum(lengths) if lengths and all(lengths) else len(raw) // _LEAST_BYTES_PER_TOKEN
    return min(tokens, MOST_EMBEDDED_TOKENS)


def _length(head: bytes) -> int:
    """0 if the head has no shape that can be read."""
    try:
        shape = _SHAPE.search(binascii.a2b_base64(head))
    except binascii.Error:
        return 0
    return int.from_bytes(shape[1][1:], "little") if shape else 0
