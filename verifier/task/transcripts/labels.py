"""What a line calls itself. None of it plays a part in judging the line."""

from dataclasses import dataclass
from typing import Any, Self

from verifier.errors import BadInput
from verifier.task.transcripts.reading import Line

MAX_LABEL_LENGTH = 512
UNNAMED = "provider"


def _is_label(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_LABEL_LENGTH
    return isinstance(value, int) and abs(value) < 2**64


@dataclass(frozen=True)
class Labels:
    line: int
    file: str | None = None
    id: str | int | None = None
    choice: int | None = None  # where a response has several
    worker: str | None = None
    provider: str = UNNAMED
    kind: str | None = None  # `class` and `variant`: what the Worker really did, which calibration reports by

    @classmethod
    def of(
        cls, line: Line, content: dict[str, Any], response: dict[str, Any], request: dict[str, Any]
    ) -> Self:
        """Without a name, a provider goes by the model that it says it serves."""
        id = next(
            (x for x in (content.get("custom_id"), content.get("id"), response.get("id")) if x is not None),
            None,
        )
        worker, kind = content.get("worker"), content.get("class")
        for key, label in (("id", id), ("worker", worker)):
            if label is not None and not _is_label(label):
                raise BadInput(
                    f"{key} is neither a whole number nor a string of up to {MAX_LABEL_LENGTH} characters"
                )
        names = (
            worker,
            content.get("provider"),
            response.get("provider"),
            response.get("model"),
            request.get("model"),
        )
        parts = [str(part) for part in (kind, content.get("variant")) if _is_label(part)]
        return cls(
            line.number,
            line.file,
            id,
            worker=None if worker is None else str(worker),
            provider=next((str(name) for name in names if _is_label(name) and name != ""), UNNAMED),
            kind="/".join(parts) if _is_label(kind) else None,
        )

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"
