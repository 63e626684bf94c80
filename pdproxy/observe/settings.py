"""Settings of what an operator sees."""

from typing import Literal

from pydantic import BaseModel, Field


class ObserveSettings(BaseModel):
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Each request has one line at `info`."
    )
