"""`verifier run`, in a process that kills itself at a chosen step. The node's own code has no such hook.

A line on stdin, such as "after scored", arms it.
"""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

from verifier.node.journal.record import DutyRecord, Passage
from verifier.node.journal.store import Journal

_armed: set[str] = set()


def _listen() -> None:
    while line := os.read(sys.stdin.fileno(), 100):
        _armed.add(line.decode().strip())
    os.kill(os.getpid(), signal.SIGKILL)  # the soak is gone


def _passing(moment: str, passages: Sequence[Passage]) -> None:
    if any(f"{moment} {passage.step}" in _armed for passage in passages):
        os.kill(os.getpid(), signal.SIGKILL)


def arm_journal() -> None:
    write = Journal.write

    def deadly_write(
        journal: Journal, duty: DutyRecord, passages: Sequence[Passage] = (), *rest: Any, **named: Any
    ) -> None:
        _passing("before", passages)
        write(journal, duty, passages, *rest, **named)
        _passing("after", passages)

    Journal.write = deadly_write  # type: ignore[method-assign, assignment]
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a soak under nohup would pass its deafness on
    threading.Thread(target=_listen, daemon=True).start()
