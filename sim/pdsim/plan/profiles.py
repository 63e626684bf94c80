"""A profile: what one server of a model on some hardware can do, as a YAML file."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from pdproxy.common.text import file_text
from pdproxy.common.values import Listed
from pdproxy.config import yaml_text
from pdproxy.config.sources import by_setting_name
from pdsim.model.scenario import Hardware, Scenario


class PlanError(Exception):
    pass


def _as_number(value: Any) -> Any:
    """Takes 1,370,000 and 1.37e6, which YAML leaves as text."""
    if not isinstance(value, str):
        return value
    grouped = re.fullmatch(r"[1-9]\d{0,2}([, \u202f]\d{3})+(\.\d+)?", value)
    try:
        return float(re.sub(r"[,\s]", "", value) if grouped else value)
    except ValueError:
        raise ValueError(f"`{value}` is not a plain number, such as 0.02 or 686000") from None


def _as_fraction(value: Any) -> Any:
    percent = isinstance(value, str) and value.endswith("%")
    return _as_number(value[:-1]) / 100 if percent else _as_number(value)


def _as_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_Count = Annotated[int, BeforeValidator(_as_number)]
_Rate = Annotated[float, Field(gt=0), BeforeValidator(_as_number)]
_Seconds = Annotated[float, Field(ge=0, le=5)]


class Profile(BaseModel):
    """A stored format: fields may be added, and any other change needs a new version."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, coerce_numbers_to_str=True)

    version: int = Field(1, ge=1, le=1)
    name: str
    model: str = ""
    kv_dtype: str = ""
    engine: Annotated[Literal["vllm", "sglang"], BeforeValidator(_as_lower_case)] = "vllm"
    gpus: int = Field(ge=1)
    ranks: int = Field(1, ge=1, le=1024)
    """Data-parallel ranks in lockstep. The speeds and sizes below are those of one rank."""
    prefill_tokens_per_s: _Rate
    prefill_step_s: _Seconds | None = None
    batch_tokens: _Count = Field(8192, ge=64)
    long_prefill_tokens: _Count = Field(0, ge=0)
    shortest_first: bool = False
    kv_tokens: _Count = Field(ge=1024)
    host_tokens: _Count = Field(0, ge=0)
    host_tokens_per_s: _Rate = Scenario.host_tokens_per_s
    store_tokens: _Count = Field(0, ge=0)
    store_tokens_per_s: _Rate = Scenario.store_tokens_per_s
    decode_prefix_cache: bool | None = None
    """By default vLLM has one, and SGLang has none."""
    decode_host_tier: bool = False
    tokenize_tokens_per_s: _Rate = Scenario.tokenize_tokens_per_s
    tokenizers_per_rank: int | None = Field(None, ge=1, le=1024)
    transfer_tokens_per_s: _Rate = 700_000
    step_s: _Seconds = Field(gt=0)
    step_per_request_s: _Seconds = 0.0
    step_per_context_token_s: Annotated[_Seconds, BeforeValidator(_as_number)] = 0.0
    max_requests: int | None = Field(None, ge=1)
    speculative_tokens: int = Field(0, ge=0, le=64)
    speculative_acceptance: Annotated[float, BeforeValidator(_as_fraction)] = Field(0.0, ge=0, le=1)
    source: str = ""
    assumed: Listed[str] = []

    @property
    def tokens_per_step(self) -> float:
        """A draft's token counts only if all those before it were accepted."""
        return sum(self.speculative_acceptance**drafted for drafted in range(self.speculative_tokens + 1))

    def pairs_with(self, other: "Profile") -> bool:
        """KV moves only between equal engines and formats. A format that is not stated matches any."""
        formats = {each.kv_dtype.lower() for each in (self, other)} - {""}
        return self.engine == other.engine and len(formats) < 2

    def for_prefill(self) -> Hardware:
        step_s = self.step_s if self.prefill_step_s is None else self.prefill_step_s
        return Hardware(
            self.prefill_tokens_per_s, self.kv_tokens, step_s, host_tokens=self.host_tokens, ranks=self.ranks
        )

    def for_decode(self, *, split: bool = True) -> Hardware:
        """Without a split, the server also has the caches that a prefill server would have."""
        caches = self.engine == "vllm" if self.decode_prefix_cache is None else self.decode_prefix_cache
        return Hardware(
            self.prefill_tokens_per_s,
            self.kv_tokens,
            self.step_s,
            self.step_per_request_s,
            self.tokens_per_step,
            self.step_per_context_token_s,
            host_tokens=self.host_tokens if self.decode_host_tier or not split else 0,
            ranks=self.ranks,
            prefix_cache=caches or not split,
            max_requests=self.max_requests,
        )

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(exclude_unset=True), sort_keys=False, allow_unicode=True)


def read_profile(path: Path) -> Profile:
    fields = {"name": path.stem} | _read_fields(path)
    try:
        profile = Profile.model_validate(fields)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise PlanError(f"{path}: {problem['loc'][0]}: {_explain(problem)}") from None
    if bool(profile.speculative_tokens) != bool(profile.speculative_acceptance):
        raise PlanError(f"{path}: set both speculative_tokens and speculative_acceptance, or neither")
    if profile.shortest_first and profile.long_prefill_tokens:
        raise PlanError(f"{path}: no engine has both shortest_first and long_prefill_tokens; keep one")
    return profile


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        document = yaml_text.typed(
            yaml_text.parse(file_text(path.expanduser().read_bytes()).replace("\t", "  "))
        )
        if not isinstance(document, dict):
            raise ValueError("expected lines such as `kv_tokens: 686000`")
        return {name: value for name, value in by_setting_name(document).items() if value is not None}
    except OSError as error:
        raise PlanError(f"{path}: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise PlanError(f"{path}: {error}") from None


def _explain(problem: ErrorDetails) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, Profile.model_fields, 1)
        return "no such field" + (f". Did you mean `{close[0]}`?" if close else "")
    if problem["type"] == "missing":
        return "it is missing"
    if name == "version":
        return "this pdsim reads version 1"
    unit = " (it is in seconds)" if name.endswith(("step_s", "request_s", "token_s")) else ""
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "it must") + unit
