"""Whether the evidence of each reveal is on its node's disk when the chain's retention ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.state import Round
from verifier.node.journal.record import DutyRecord, Step
from verifier.task.receipt import RECEIPT_FILE, VALUES_FILE


@dataclass
class _Kept:
    required: tuple[Path, ...]  # the receipt and its values
    task_file: Path  # a node cannot write this for data that it lacks, or on a failing disk
    had_task_file: bool = False

    def lacking(self) -> list[Path]:
        return [
            path for path in (*self.required, *[self.task_file] * self.had_task_file) if not path.exists()
        ]


class Retention:
    def __init__(self, chain: Chain, state_dirs: Mapping[str, Path]) -> None:
        self.checked = 0
        self.lost: list[str] = []
        self._state_dirs = state_dirs
        self._kept: dict[tuple[bytes, str], _Kept] = {}  # by Task id and operator
        chain.watchers.append(self._follow)

    @property
    def is_whole(self) -> bool:
        return not any(kept.lacking() for kept in self._kept.values())

    def look(self) -> None:
        """Note the Task folders that have appeared, since only those can be deleted."""
        for kept in self._kept.values():
            kept.had_task_file = kept.had_task_file or kept.task_file.exists()

    def close(self) -> None:
        """Check those whose retention is still running."""
        for key in list(self._kept):
            self._check(*key)

    def _follow(self, event: Event, round_: Round) -> None:
        task_id = round_.facts.task_id
        for operator in round_.reveals.keys() & self._state_dirs.keys():
            if event == Event.CLOSED:
                record, state = (
                    DutyRecord(task_id.hex(), round_.number, Step.CLOSED),
                    self._state_dirs[operator],
                )
                required = tuple(record.receipt_folder(state) / name for name in (RECEIPT_FILE, VALUES_FILE))
                self._kept[task_id, operator] = _Kept(required, record.task_folder(state) / "task.json")
            elif event == Event.PRUNED and (task_id, operator) in self._kept:
                self._check(task_id, operator)

    def _check(self, task_id: bytes, operator: str) -> None:
        self.checked += 1
        if lacking := self._kept.pop((task_id, operator)).lacking():
            names = ", ".join(path.name for path in lacking)
            self.lost.append(f"evidence lost: Task {task_id.hex()} of {operator} has no {names}")
