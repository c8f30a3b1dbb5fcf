"""The daemon, in a process that kills itself at a chosen step. The node's own code has no such hook.

A line on stdin, such as "after scored", arms it.
"""

import os
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verifier.network.keystore import load_key, stored_password
from verifier.node import logs
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.process import run_node, with_signals
from verifier.node.settings import load_settings

_armed: set[str] = set()


def _listen() -> None:
    for line in open(sys.stdin.fileno(), closefd=False):  # noqa: SIM115
        _armed.add(line.strip())
    os.kill(os.getpid(), signal.SIGKILL)  # the soak is gone


def _passing(moment: str, step: object) -> None:
    if f"{moment} {step}" in _armed:
        os.kill(os.getpid(), signal.SIGKILL)


def _arm_journal() -> None:
    add, update = Journal.add, Journal.update

    def deadly_add(journal: Journal, duty: DutyRecord, height: int) -> None:
        _passing("before", duty.step)
        add(journal, duty, height)
        _passing("after", duty.step)

    def deadly_update(
        journal: Journal, duty: DutyRecord, changes: Mapping[str, Any], *args: Any, **rest: Any
    ) -> None:
        _passing("before", changes.get("step"))
        update(journal, duty, changes, *args, **rest)
        _passing("after", changes.get("step"))

    for name, method in (("add", deadly_add), ("update", deadly_update)):
        setattr(Journal, name, method)


if __name__ == "__main__":
    _arm_journal()
    threading.Thread(target=_listen, daemon=True).start()
    logs.configure(as_json=True)
    settings = load_settings(Path(sys.argv[1]), engine={"device": "cpu"})
    key = load_key(settings.key.keystore, stored_password(settings.key.password_file) or "")
    with_signals(lambda stop: run_node(settings, key, stop))
