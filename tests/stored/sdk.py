"""The official OpenAI SDK as a client of stored Responses."""

import openai

from pdsim.engine import expected_text
from tests.sim.legs import RESPONSES

LONG = "A long first question. " * 200


def client_of(site, replica, key="none"):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # Loading the CAs takes longer than a test.
    client = openai.AsyncOpenAI(base_url=replica.url + "/v1", api_key=key, max_retries=0, http_client=http)
    site.push_async_callback(client.close)
    return client


async def respond(client, text, previous=None, *, stream=False, **fields):
    """The finished response. A stream is left the moment that it says so."""
    fields = {"model": "sim", "input": text} | fields
    if previous is not None:
        fields["previous_response_id"] = getattr(previous, "id", previous)
    if not stream:
        return await client.responses.create(**fields)
    ids = set()
    async with await client.responses.create(stream=True, **fields) as events:
        async for event in events:
            if response := getattr(event, "response", None):
                ids.add(response.id)
                if response.status != "in_progress":
                    assert ids == {response.id}
                    return response
                assert not getattr(response, "store", False)
    raise AssertionError("the stream ended without a response")


def answer_to(*texts, **fields):
    """What the simulated model says to a conversation whose turns are the user's and its own, in turn."""
    items = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return expected_text(RESPONSES, {"input": items, **fields}, answer_tokens=6)
