"""The supervised engine's process, and the pickled messages on the socket to its parent.

In: (config, build, hang_seconds, log level), then (number, Request), or (number, None) to cancel.
Out: the load's error or (EngineInfo, Status); then Status and (number, Scores or an error); LogRecords.
"""

import ctypes
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

from verifier.engine.interface import Scores
from verifier.engine.remote.replica import (
    FIRST_STATUS_SECONDS,
    STATUS_SECONDS,
    Replica,
    Reporting,
    Status,
    portable,
)

PR_SET_PDEATHSIG = 1


def receive(channel: socket.socket) -> Iterator[Any]:
    """Messages until the other end goes. Raises TimeoutError if the socket has a timeout."""
    with channel.makefile("rb") as stream, suppress(EOFError, pickle.UnpicklingError, ConnectionError):
        while True:
            yield pickle.load(stream)


def start_sending(channel: socket.socket, outbox: SimpleQueue[Any]) -> threading.Thread:
    """Each end writes from a thread of its own and never stops reading, so no size can deadlock them."""

    def send() -> None:
        with suppress(OSError):  # whoever reads the socket notices too
            while (message := outbox.get()) is not None:
                channel.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    sender = threading.Thread(target=send, name="engine-sender", daemon=True)
    sender.start()
    return sender


def serve(channel: socket.socket) -> None:
    messages, outbox = receive(channel), SimpleQueue[Any]()
    config, build, hang_seconds, log_level = next(messages)
    sender = start_sending(channel, outbox)
    logging.basicConfig(level=log_level, format="%(message)s", handlers=[QueueHandler(outbox)])
    logging.captureWarnings(True)
    try:
        engine = build(config)
        replica = engine if isinstance(engine, Reporting) else Replica(engine, hang_seconds)
    except Exception as error:
        outbox.put(portable(error))
        outbox.put(None)
        sender.join()
        return
    # Asking a Replica for its status would start its probe, ahead of the requests that wait for this load.
    outbox.put((replica.info, Status(()) if isinstance(replica, Replica) else replica.status()))
    futures: dict[int, Future[Scores]] = {}

    def report() -> None:
        status = Status(())
        while True:
            time.sleep(STATUS_SECONDS if status.replicas else FIRST_STATUS_SECONDS)
            outbox.put(status := replica.status())

    def answer(number: int, done: Future[Scores]) -> None:
        del futures[number]
        if done.cancelled():
            return
        if error := done.exception():
            outbox.put(replica.status())  # first, so that the caller's retry waits for a sound engine
        outbox.put((number, portable(error) if error else done.result()))

    threading.Thread(target=report, daemon=True).start()
    for number, request in messages:
        if request:
            futures[number] = future = replica.submit(request)
            future.add_done_callback(partial(answer, number))
        elif unwanted := futures.get(number):
            unwanted.cancel()


def main(descriptor: int, parent: int) -> None:
    # The end of the socket says the same, but not to a process that is loading or stuck in a driver.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:
        os.set_inheritable(descriptor, False)
        serve(socket.socket(fileno=descriptor))
    os._exit(0)  # an orderly exit would wait for the device


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
