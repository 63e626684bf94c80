"""The client APIs: where each keeps its prompt, limits and usage, and what its stream says. No I/O."""

from pdproxy.apis.base import Api
from pdproxy.apis.chat import Chat
from pdproxy.apis.completions import Completions
from pdproxy.apis.generate import Generate
from pdproxy.apis.messages import Messages
from pdproxy.apis.responses import Responses
from pdproxy.apis.token_ids import TokenIds

__all__ = ["APIS", "Api", "Chat"]

APIS: dict[str, Api] = {
    api.path: api for api in (Chat(), Completions(), Responses(), Messages(), Generate(), TokenIds())
}
"""The generation routes, by path."""
