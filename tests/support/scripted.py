"""Scorers that misbehave on demand, in a child process or a Ray replica. They need no torch."""

import json
import logging
import os
import signal
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from support.waiting import wait_until
from verifier.engine.interface import EngineInfo, Request, Scores
from verifier.errors import BadInput, EngineFault

# The first prompt token says what to do.
ANSWER, HOLD, CRASH, BREAK, REFUSE, SHOUT, STALL_ONCE, BREAK_ONCE = range(8)


def request(action=ANSWER, length=4):
    return Request(np.array([action], np.uint32), np.arange(length, dtype=np.uint32), 2)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def claim(path):
    """True for the first process to ask."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Scripted:
    """Files in `model_dir` steer its load and record what it saw. Its ranks are its pid."""

    def __init__(self, config):
        self.folder, self.broken = config.model_dir, False
        (self.folder / f"loading-{os.getpid()}").write_text(json.dumps([config.device, sorted(os.environ)]))
        wait_until(lambda: not (self.folder / "pause").exists())
        if (self.folder / "unloadable").exists():
            raise BadInput("the weights are missing")
        is_odd = (self.folder / "one-differs").exists() and claim(self.folder / "differed")
        self.info = EngineInfo(100, 1 << 20, 64, {"device": "cpu", "torch": "old" if is_odd else "new"})

    def submit(self, request):
        future, action = Future(), request.prompt[0]
        if action in (STALL_ONCE, BREAK_ONCE) and claim(self.folder / f"done-{action}"):
            action = HOLD if action == STALL_ONCE else BREAK
        if action == HOLD:
            future.add_done_callback(lambda _: (self.folder / "cancelled").touch())
            (self.folder / "holding").touch()
        elif action == CRASH:
            os._exit(3)
        elif action in (BREAK, REFUSE):
            self.broken = action == BREAK
            future.set_exception(EngineFault("device-side assert") if self.broken else BadInput("too long"))
        else:
            if action == SHOUT:
                print("on stdout", flush=True)
                logging.getLogger("verifier.engine.batching.loop").warning("Out of memory at %d", 64)
            top_ids = np.repeat(request.output[:, None], request.top_k, 1)
            top = -top_ids.astype(np.float32)
            future.set_result(Scores(top[:, 0], np.full(len(top), os.getpid(), np.uint32), top_ids, top))
        return future

    def close(self):
        pass


class KilledOnce:
    """A real engine. The first such process to be given a fourth request is killed while it runs."""

    def __init__(self, build, marker, config):
        self.engine, self.marker, self.requests = build(config), marker, 0
        self.info = self.engine.info

    def submit(self, request):
        future = self.engine.submit(request)
        self.requests += 1
        if self.requests == 4 and claim(self.marker):
            os.kill(os.getpid(), signal.SIGKILL)
        return future
