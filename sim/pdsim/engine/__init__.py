"""Simulated inference engines: real HTTP servers with the shapes, timing and strictness of real ones.

server     SimEngine: life cycle, request log, API key, control routes
serving    the life of one generation request, with the points where faults strike
calls      a request body as a Call;  prompts  the chat template;  model  tokens and text
gpu        timing and KV capacity;  steps  which prompts each prefill step computes
cache      the prefix cache and its tiers;  leases  KV that waits for decode
writers    each API's standard answer and stream
dialects/  what differs between engines: handshake, refusals, extra fields, admin routes
"""

from pdsim.engine.dialects.base import Dialect
from pdsim.engine.expected import expected_prompt_tokens, expected_text
from pdsim.engine.faults import Fault
from pdsim.engine.server import Received, SimEngine
from pdsim.engine.settings import Settings

__all__ = ["Dialect", "Fault", "Received", "Settings", "SimEngine", "expected_prompt_tokens", "expected_text"]
