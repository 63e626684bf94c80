"""Settings that bound a request's waits and retries."""

from pydantic import BaseModel, Field


class FlowSettings(BaseModel):
    max_wait_s: float = Field(60.0, gt=0, description="The longest wait in a pool's line.")
    max_queued_requests: int = Field(
        10_000, ge=0, description="The most requests in a pool's line, per replica."
    )
    max_queued_bytes: int = Field(1024**3, ge=0, description="The most bytes of prompts in that line.")
    outage_wait_s: float = Field(
        10.0, ge=0, description="How long into a pool's outage requests wait for it."
    )
    first_token_timeout_s: float = Field(
        120.0,
        gt=0,
        description="A stream's wait for its first token, plus as much again for every 25,000 prompt tokens.",
    )
    silence_timeout_s: float = Field(120.0, gt=0, description="The longest pause in a stream after that.")
    request_timeout_s: float = Field(3600.0, gt=0, description="The whole time for an unstreamed answer.")
    max_attempts: int = Field(
        4, ge=1, description="Attempts at a request that reach an engine, the first included."
    )
    resume: bool = Field(
        True, description="Go on with a broken stream on other endpoints, where that is safe."
    )
