"""What a running node leaves in its journal every few seconds, for `status`, `board` and `doctor`."""

from typing import Self

from pydantic import BaseModel, ValidationError


class LoadedModel(BaseModel):
    name: str
    memory: str | None  # the engine's plan, in words
    context_length: int
    longest_task: int
    tokens_per_second: float


class Heartbeat(BaseModel):
    time: float  # Unix seconds
    obstacles: dict[str, str]
    denom: str | None = None
    start_seconds: float | None = None
    models: list[LoadedModel] = []
    streams: dict[str, str | None] = {}  # by Builder: why no stream is bound, or None if one is

    @classmethod
    def read(cls, meta: dict[str, str]) -> Self | None:
        try:
            return cls.model_validate_json(meta.get("heartbeat", ""))
        except ValidationError:
            return None
