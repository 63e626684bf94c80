"""Every API through pdproxy on each real pair, against one server's answer."""

import json

import anthropic
import openai
import pytest

from tests.real_engines.clients import STORY, Client, assistant, post, user
from tests.real_engines.launches import CONTEXT_TOKENS, LLAMACPP_SLOTS, MODEL
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.splits import FOUR_APIS

QUESTION = [user(f"{STORY} Think about it carefully, and then tell me what my dog is called.")]
FOLLOW_UP = user(f"Once more: {STORY} What does he steal?")  # a store hands over only full blocks
TWO_PROMPTS = [f"My dog is called {name}. Again: my dog is called" for name in ("Rex", "Max")]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def nothing_stays_booked(stack):
    yield
    wait_until(stack.proxy.idle, "every booking to be released", 10)


@both_ways
@pytest.mark.parametrize("api", [*FOUR_APIS, "generate"])
def test_a_cold_and_a_warm_turn_match_one_server_and_report_the_prefills_hit(stack, api, stream):
    if api not in stack.split.apis:
        pytest.skip("this engine does not split that route")
    if stack.split.engine == "llamacpp":  # it knows no cache salt
        for slot in range(LLAMACPP_SLOTS):
            assert post(f"{stack.prefill.url}/slots/{slot}?action=erase", {})[0] == 200
    client, single = Client(stack.proxy.url), Client(stack.single.url)

    def turn(turns):
        before = stack.transferred()
        answer = client.ask(api, turns, stream=stream)
        wait_until(lambda: stack.transferred() > before, "the engines to count a transfer", 10)
        assert answer.text
        assert answer.uncached() == single.ask(api, turns).uncached()
        return answer

    cold = turn(QUESTION)
    assert cold.cached_tokens == 0
    warm = turn([*QUESTION, assistant(cold.text), FOLLOW_UP])
    assert warm.cached_tokens == cold.prompt_tokens - cold.prompt_tokens % stack.split.block_tokens > 0


def test_a_proxy_that_starts_later_keeps_prefills_cache_and_distrusts_decodes(stack):
    if stack.split.engine not in ("vllm", "vllm-push"):
        pytest.skip("only these decodes both cache what they are handed, and count it")
    first = Client(stack.proxy.url)
    answer = first.ask("chat", QUESTION)
    flags = ("--engine", stack.split.engine, "--prefill", stack.prefill.url, "--decode", stack.decode.url)
    with serving(*flags, "--disaggregate", "always") as later:
        second, before = Client(later.url), stack.transferred()
        second.extra = first.extra
        again = second.ask("chat", QUESTION)
        assert again.uncached() == answer.uncached() and again.cached_tokens > 0
        whole_prompt = before + answer.prompt_tokens - 1
        wait_until(lambda: stack.transferred() >= whole_prompt, "decode to load the whole prompt", 10)


def complete(url, stream, **request):
    """The text of each choice by its index, and the prompt and output counts."""
    client = Client(url)
    request |= {"model": MODEL, "max_tokens": 3, "extra_body": client.extra | request.get("extra_body", {})}
    if stream:
        chunks = list(
            client.openai.completions.create(**request, stream=True, stream_options={"include_usage": True})
        )
    else:
        chunks = [client.openai.completions.create(**request)]
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return texts, chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens


@both_ways
def test_each_of_a_list_of_prompts_gets_its_own_answer(stack, stream):
    answer = complete(stack.proxy.url, stream, prompt=TWO_PROMPTS)
    assert answer == complete(stack.single.url, False, prompt=TWO_PROMPTS)
    assert "Rex" in answer[0][0] and "Max" in answer[0][1]


@both_ways
@pytest.mark.parametrize("prompt", [TWO_PROMPTS[0], TWO_PROMPTS], ids=["one prompt", "two prompts"])
def test_several_samples(stack, stream, prompt):
    # vLLM refuses n > 1 at temperature 0. Keeping only the likeliest token is as greedy.
    request = {"prompt": prompt, "n": 2, "extra_body": {"temperature": 1, "top_k": 1}}
    answer = complete(stack.proxy.url, stream, **request)
    assert answer == complete(stack.single.url, False, **request)
    assert len(answer[0]) == (2 if isinstance(prompt, str) else 4)


def test_prompt_logprobs_are_complete_or_refused_with_the_way_to_get_them(stack):
    if stack.split.engine == "llamacpp":
        pytest.skip("llama.cpp gives no logprobs for a prompt")
    path = "/v1/completions"
    body = {"model": MODEL, "prompt": STORY, "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 1}
    status, text = post(stack.proxy.url + path, body)
    if stack.split.engine == "sglang":
        assert status == 400 and "/generate" in text
        return
    ours, theirs = (
        json.loads(each)["choices"][0]["logprobs"] for each in (text, post(stack.single.url + path, body)[1])
    )
    assert ours["tokens"] == theirs["tokens"]
    assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=1e-3)


@both_ways
def test_generate_gives_the_prompts_logprobs(stack, stream):
    if "generate" not in stack.split.apis:
        pytest.skip("the engine has no such route")
    body = {"text": STORY, "sampling_params": {"temperature": 0, "max_new_tokens": 3}, "stream": stream}

    def logprobs(url):
        text = post(f"{url}/generate", body | {"return_logprob": True, "logprob_start_len": 0})[1]
        info = json.loads(text.split("\n\n")[-3].removeprefix("data: ") if stream else text)["meta_info"]
        return [entry[0] for entry in info["input_token_logprobs"][1:] + info["output_token_logprobs"]]

    assert logprobs(stack.proxy.url) == pytest.approx(logprobs(stack.single.url), abs=1e-3)


@both_ways
@pytest.mark.parametrize("api", FOUR_APIS)
def test_a_prompt_that_is_too_long_gets_the_engines_400(stack, api, stream):
    wording = "prompt is too long" if api == "messages" else "context (length|size)"
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=wording):
        Client(stack.proxy.url).ask(api, [user("word " * CONTEXT_TOKENS)], stream=stream)


@both_ways
def test_a_limit_that_only_decode_can_refuse_gets_its_400(stack, stream):
    if stack.split.engine == "llamacpp":
        pytest.skip("llama.cpp takes any limit")
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT_TOKENS)):
        Client(stack.proxy.url).ask("chat", QUESTION, stream=stream, limit=CONTEXT_TOKENS + 1)
    if stack.split.engine == "vllm":
        wait_until(
            lambda: not stack.prefill.metric("vllm:kv_cache_usage_perc"), "prefill to free its blocks", 10
        )


@pytest.mark.parametrize("n", [1, 2])
def test_a_clients_own_handshake_fields_do_no_harm_and_none_come_back(stack, n):
    # Passed on, the first of these makes a vLLM server exit, and the rest make SGLang wait in the wrong room.
    harmful = {"kv_transfer_params": {"do_remote_prefill": True}, "bootstrap_room": 0, "routed_dp_rank": 7}
    body = {"model": MODEL, "prompt": TWO_PROMPTS[0], "max_tokens": 2, "top_k": 1, "n": n}
    status, text = post(f"{stack.proxy.url}/v1/completions", body | harmful)
    assert status == 200
    assert [choice["text"] for choice in json.loads(text)["choices"]] == [" Rex."] * n
    assert "remote_" not in text and "bootstrap" not in text
    assert stack.prefill.ready() and stack.decode.ready()


def test_models_and_token_counts_come_from_an_engine(stack):
    client = Client(stack.proxy.url)
    assert [model.id for model in client.openai.models.list()] == [MODEL]
    counted = client.anthropic.messages.count_tokens(model=MODEL, messages=QUESTION)
    assert counted.input_tokens == client.ask("messages", QUESTION, limit=1).prompt_tokens


def test_a_named_tool_on_messages_is_split_though_its_parser_reads_json(stack):
    if not stack.split.engine.startswith("vllm"):
        pytest.skip("only vLLM parses prefill's token")
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    before, client = stack.transferred(), Client(stack.proxy.url)
    tools = {
        "tools": [{"name": "count", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "count"},
    }
    answer = client.anthropic.messages.create(
        model=MODEL, messages=QUESTION, max_tokens=30, extra_body=client.extra, **tools
    )
    assert answer.content[-1].input == {"n": 1}
    wait_until(lambda: stack.transferred() > before, "the engines to count a transfer", 10)
