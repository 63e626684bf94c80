"""The engines that can be simulated, by the name that `--engine` takes."""

from pdsim.engine.dialects.base import Dialect
from pdsim.engine.dialects.llamacpp import Llamacpp
from pdsim.engine.dialects.sglang import Sglang
from pdsim.engine.dialects.trtllm import Trtllm
from pdsim.engine.dialects.vllm import Vllm
from pdsim.engine.dialects.vllm_mooncake import VllmMooncake
from pdsim.engine.dialects.vllm_push import VllmPush
from pdsim.engine.dialects.vllm_store import VllmStore

DIALECTS: dict[str, type[Dialect]] = {
    "vllm": Vllm,
    "vllm-push": VllmPush,
    "vllm-mooncake": VllmMooncake,
    "vllm-store": VllmStore,
    "sglang": Sglang,
    "trtllm": Trtllm,
    "llamacpp": Llamacpp,
}
