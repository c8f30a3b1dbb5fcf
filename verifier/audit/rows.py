"""An audit's rows: each has a stable id, a claim, and what became of the claim."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

from verifier.errors import EngineFault, InvalidEvidence, Unavailable, require
from verifier.protocol.records import Record

S = TypeVar("S")


class RowStatus(StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    UNAVAILABLE = "UNAVAILABLE"  # a source did not answer
    SKIPPED = "SKIPPED"  # does not apply


class Check(Record):
    id: str
    status: RowStatus
    claim: str
    detail: str = ""
    by_hand: str = ""  # for an UNAVAILABLE row, how to check it anyway


class NotApplicable(Exception):
    """Makes a row SKIPPED."""


class NoSource(Unavailable):
    """Makes a row UNAVAILABLE."""

    def __init__(self, reason: object, by_hand: str) -> None:
        super().__init__(str(reason))
        self.by_hand = by_hand


@dataclass(frozen=True)
class Row(Generic[S]):
    """`test` raises unless the claim holds for its subject, and may return a remark."""

    id: str
    claim: str
    test: Callable[[S], str | None]

    def run(self, subject: S, prefix: str = "") -> Check:
        by_hand = ""
        try:
            status, detail = RowStatus.PASS, self.test(subject) or ""
        except InvalidEvidence as failure:
            status, detail = RowStatus.FAIL, failure.reason
        except EngineFault as fault:  # values from which no Verifier may make a result
            status, detail = RowStatus.FAIL, str(fault)
        except NoSource as absence:
            status, detail, by_hand = RowStatus.UNAVAILABLE, str(absence), absence.by_hand
        except NotApplicable as reason:
            status, detail = RowStatus.SKIPPED, str(reason)
        return Check(id=prefix + self.id, status=status, claim=self.claim, detail=detail, by_hand=by_hand)


class Rows(list[Row[S]]):
    """Rows over one kind of subject, in the order of their definitions."""

    def add(self, id: str, claim: str) -> Callable[[Callable[[S], str | None]], Callable[[S], str | None]]:
        def register(test: Callable[[S], str | None]) -> Callable[[S], str | None]:
            self.append(Row(id, claim, test))
            return test

        return register

    def run(self, subject: S, prefix: str = "") -> list[Check]:
        return [row.run(subject, prefix) for row in self]

    def skip(self, reason: str) -> list[Check]:
        return [Check(id=row.id, status=RowStatus.SKIPPED, claim=row.claim, detail=reason) for row in self]


def holds(checks: Iterable[Check], *, strict: bool = False) -> bool:
    failing = (RowStatus.FAIL, RowStatus.UNAVAILABLE) if strict else (RowStatus.FAIL,)
    return not any(check.status in failing for check in checks)


def tally(checks: Iterable[Check]) -> str:
    counts = Counter(check.status for check in checks)
    words = zip(RowStatus, ("passed", "failed", "unavailable", "skipped"), strict=True)
    return ", ".join(f"{counts[status]} {word}" for status, word in words if counts[status])


def expect(condition: object, reason: str) -> None:
    require(condition, "audit", reason)


def _shown(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)[:200]


def expect_equal(name: str, stated: object, found: object, source: str = "recomputes to") -> None:
    """Records are compared field by field, so that the failure names the one that differs."""
    if isinstance(stated, Record) and isinstance(found, Record):
        expect_fields(stated, dict(found), source, f"{name}.")
    elif isinstance(stated, tuple) and isinstance(found, tuple):
        expect_equal(f"the length of {name}", len(stated), len(found), source)
        for index, pair in enumerate(zip(stated, found, strict=True)):
            expect_equal(f"{name}.{index}", *pair, source)
    else:
        expect(stated == found, f"{name} is {_shown(stated)}, but {source} {_shown(found)}")


def expect_fields(stated: object, found: Mapping[str, object], source: str, prefix: str = "") -> None:
    for name, value in found.items():
        expect_equal(prefix + name, getattr(stated, name), value, source)
