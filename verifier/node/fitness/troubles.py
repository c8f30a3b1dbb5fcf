"""What is wrong with a node that must keep running. Each trouble stops new hands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from verifier.errors import VerifierError


@dataclass
class Troubles:
    must_run: bool = False  # a duty is open, so refusing to start could cost a jailing
    found: dict[str, str] = field(default_factory=dict)

    def report(self, label: str, reason: str) -> None:
        self.found[label] = reason

    def clear(self, label: str) -> None:
        self.found.pop(label, None)

    def update(self, label: str, reason: str | None) -> None:
        self.report(label, reason) if reason else self.clear(label)

    @contextmanager
    def tolerating(self, label: str) -> Iterator[None]:
        """A step of the start that a reveal does not need. With no duty open, its failure ends the start."""
        try:
            yield
        except (VerifierError, OSError) as error:
            if not self.must_run:
                raise
            self.report(label, "; ".join(filter(None, (self.found.get(label), str(error)))))
