"""The engines that can be simulated, by the name that `--engine` takes."""

from pdsim.engine.dialects.base import Dialect
from pdsim.engine.dialects.sglang import Sglang
from pdsim.engine.dialects.vllm import Vllm

DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang}
