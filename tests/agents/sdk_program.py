"""A program on the OpenAI Agents SDK that leaves its conversation on the server, and streams."""

import asyncio
import subprocess
import sys
from pathlib import Path

import openai
from agents import Agent, Runner, function_tool, set_tracing_disabled

LAST_ID = Path("last_response_id")


@function_tool
def shell(command: str) -> str:
    """Run a shell command."""
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout


async def main(prompt):
    helper = Agent(name="helper", instructions="You help with one task.", tools=[shell]).as_tool(
        "helper", "Delegate a task."
    )
    agent = Agent(name="main", instructions="You are a careful engineer. " * 200, tools=[shell, helper])
    previous = LAST_ID.read_text() if LAST_ID.exists() else None
    result = Runner.run_streamed(agent, prompt, previous_response_id=previous, auto_previous_response_id=True)
    try:
        async for _ in result.stream_events():
            pass
    except openai.APIError as error:
        sys.exit(f"{type(error).__name__} with code {error.code}")
    LAST_ID.write_text(result.last_response_id)
    print(result.final_output)


set_tracing_disabled(True)
asyncio.run(main(sys.argv[1]))
