"""The handshakes: what each engine needs in the two legs. No I/O."""

from pdproxy.engines.base import Handshake
from pdproxy.engines.sglang import Sglang
from pdproxy.engines.vllm import Vllm

HANDSHAKES: dict[str, type[Handshake]] = {"vllm": Vllm, "sglang": Sglang}
