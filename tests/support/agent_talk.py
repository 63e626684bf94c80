"""One coding agent's conversation, with reasoning and tool calls, in the form that each API gives it."""

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def talk(path, text, calls_per_task=(3, 3, 3)):
    """A person sets several tasks. For each, the assistant thinks and calls a tool that returns `text`.

    The last task is unfinished, so a reasoning template keeps its reasoning and drops that of the others.
    """
    person, call, reply = _WRITERS[path]
    turns = []
    for task, calls in enumerate(calls_per_task):
        if task:
            turns.append(reply("Done."))
        turns.append(person(f"Task {task}: what is my dog called?"))
        for step in range(calls):
            turns += call(f"call_{task}_{step}", f"I should read page {step}.", f"Page {step}. {text}")
    return {"input" if path == RESPONSES else "messages": turns}


def _says(role, **more):
    return lambda text: {"role": role, "content": text, **more}


def _chat_call(name, thought, result):
    call = {"id": name, "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


def _responses_call(name, thought, result):
    content = [{"type": "reasoning_text", "text": thought}]
    return [
        {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": content},
        {"type": "function_call", "call_id": name, "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": name, "output": result},
    ]


def _messages_call(name, thought, result):
    thinking = {"type": "thinking", "thinking": thought, "signature": "s"}
    return [
        {
            "role": "assistant",
            "content": [thinking, {"type": "tool_use", "id": name, "name": "read", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]},
    ]


_WRITERS = {
    CHAT: (_says("user"), _chat_call, _says("assistant")),
    RESPONSES: (_says("user", type="message"), _responses_call, _says("assistant", type="message")),
    MESSAGES: (_says("user"), _messages_call, _says("assistant")),
}
