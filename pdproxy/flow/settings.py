"""Settings that bound a request's waits and retries."""

from pydantic import BaseModel, Field


class FlowSettings(BaseModel):
    max_wait_s: float = Field(
        3600.0, gt=0, description="Refuse a request that has waited this many seconds in a pool's queue."
    )
    max_queued_requests: int = Field(
        10_000, ge=0, description="Each replica lets at most this many requests wait in a pool's queue."
    )
    max_queued_bytes: int = Field(
        1024**3,
        ge=0,
        description="Each replica lets at most this many bytes of prompts wait in a pool's queue.",
    )
    outage_wait_s: float = Field(
        10.0,
        ge=0,
        description="When a pool has no usable endpoints, requests wait for it until the outage is this "
        "many seconds old. After that they are refused at once.",
    )
    first_token_timeout_s: float = Field(
        120.0,
        gt=0,
        description="A stream waits this many seconds for its first token, and as long again for every "
        "25,000 prompt tokens.",
    )
    silence_timeout_s: float = Field(
        120.0,
        gt=0,
        description="After its first token, a stream may pause for this many seconds, or for longer while "
        "its engine may be holding back a tool call.",
    )
    request_timeout_s: float = Field(
        3600.0,
        gt=0,
        description="An unstreamed answer, or a tool call that is held back, may take this many seconds.",
    )
    max_attempts: int = Field(
        4,
        ge=1,
        description="Make at most this many attempts that reach an engine for each request, the first "
        "included.",
    )
    resume: bool = Field(
        True, description="When a stream breaks, resume it on other endpoints if that is safe."
    )
