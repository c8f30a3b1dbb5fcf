"""One row of the doctor's report."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    PASS = "PASS"
    WARN = "WARN"
    FAIL = "FAIL"
    SKIPPED = "SKIPPED"


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    detail: str
    fix: str = ""


def passed(name: str, detail: object) -> Finding:
    return Finding(name, Status.PASS, str(detail))


def failed(name: str, detail: object, fix: str, status: Status = Status.FAIL) -> Finding:
    return Finding(name, status, str(detail), fix)


def judged(name: str, is_well: object, detail: object, fix: str, otherwise: Status = Status.FAIL) -> Finding:
    return passed(name, detail) if is_well else failed(name, detail, fix, otherwise)


def skipped(why: str, *names: str) -> list[Finding]:
    return [Finding(name, Status.SKIPPED, why) for name in names]
