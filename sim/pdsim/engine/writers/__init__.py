"""Each API's answer and event stream in its common form. Dialects subclass these to add their own fields."""

from pdsim.engine.writers.base import DONE, LOGPROB, Writer, data_event, json_response, nulls
from pdsim.engine.writers.choices import Chat, Completions
from pdsim.engine.writers.messages import Messages
from pdsim.engine.writers.responses import Responses

__all__ = [
    "DONE",
    "LOGPROB",
    "Chat",
    "Completions",
    "Messages",
    "Responses",
    "Writer",
    "data_event",
    "json_response",
    "nulls",
]
