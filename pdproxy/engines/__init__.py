"""The handshakes: what each engine needs in a request's prefill and decode calls. They do no I/O.

`base` is the interface, and each engine has a module named after it. `*_facts` and `vitals` read what an
engine says about itself, partly from its `metrics`. `tokens` and `vllm_tokens` get a prompt's token ids,
and `turns` cuts a conversation into slices.
"""

from pdproxy.engines.base import Handshake
from pdproxy.engines.declared import Declared
from pdproxy.engines.llamacpp import Llamacpp
from pdproxy.engines.sglang import Sglang
from pdproxy.engines.trtllm import Trtllm
from pdproxy.engines.unsplit import Unsplit
from pdproxy.engines.vllm import Vllm
from pdproxy.engines.vllm_mooncake import VllmMooncake
from pdproxy.engines.vllm_push import VllmPush
from pdproxy.engines.vllm_store import VllmStore

HANDSHAKES: dict[str, type[Handshake]] = {
    "vllm": Vllm,
    "vllm-push": VllmPush,
    "vllm-mooncake": VllmMooncake,
    "vllm-store": VllmStore,
    "sglang": Sglang,
    "trtllm": Trtllm,
    "llamacpp": Llamacpp,
    "declared": Declared,
    "unsplit": Unsplit,
}
