"""Structured logs on stderr: one event a line, as JSON or as key=value text. Logging never blocks."""

import atexit
import json
import logging
import os
import select
import sys
import threading
import time
from datetime import UTC, datetime
from queue import SimpleQueue

_log = logging.getLogger("verifier.node")
_STDERR = 2
_MAX_WAITING_LINES, _MAX_LINE_BYTES = 2_000, 32 << 10
_BLOCKED_SECONDS, _FLUSH_SECONDS = 3, 2
_END = b"\0end\n"


def event(
    name: str, level: int = logging.INFO, *, trace: BaseException | None = None, **fields: object
) -> None:
    """Fields are ids, heights, counts and error messages: never text, token ids, salts or keys."""
    _log.log(level, name, extra={"fields": fields}, exc_info=trace)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["trace"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | fields, default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return " ".join((time, f"{head['level']:7}", ascii(head["event"])[1:-1], *pairs))


class _Relay:
    """Puts a pipe that is always read in stderr's place, and copies from it to the real one.

    It works on the descriptor, so libraries and the engine's process cannot block on stderr either.
    """

    def __init__(self) -> None:
        self._real = os.dup(_STDERR)
        source, sink = os.pipe()
        os.dup2(sink, _STDERR)
        os.close(sink)
        self._lines = SimpleQueue[bytes]()
        self._dropped = 0
        self._writing_since: float | None = None
        self._failure: str | None = None
        self._writer = threading.Thread(target=self._write, name="log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=(source,), name="log-reader", daemon=True).start()
        atexit.register(self._flush)

    @property
    def problem(self) -> str | None:
        since = self._writing_since
        if since and time.monotonic() - since > _BLOCKED_SECONDS:
            return "nothing reads stderr, so the log is held up"
        return self._failure

    def _read(self, source: int) -> None:
        with os.fdopen(source, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                if self._lines.qsize() < _MAX_WAITING_LINES or line.endswith(_END):
                    self._lines.put(line)
                else:
                    self._dropped += 1

    def _write(self) -> None:
        reported = 0
        while not (line := self._lines.get()).endswith(_END):
            self._put(line)
            if self._dropped > reported and self._lines.empty():
                lost, reported = self._dropped - reported, self._dropped
                event("log lines were dropped", logging.WARNING, lines=lost)
        self._put(line.removesuffix(_END))

    def _put(self, data: bytes) -> None:
        self._writing_since = time.monotonic()
        try:
            while data:
                select.select([], [self._real], [])  # whoever shares it may have made it non-blocking
                data = data[os.write(self._real, data) :]
            self._failure = None
        except OSError as error:
            self._failure = f"the log cannot be written: {error.strerror}"
        self._writing_since = None

    def _flush(self) -> None:
        os.write(_STDERR, _END)
        self._writer.join(_FLUSH_SECONDS)


_relay: _Relay | None = None


def configure(as_json: bool) -> None:
    """For the rest of this process: text for a person at a terminal, and JSON for everything else."""
    global _relay
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json or not sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("verifier").setLevel(logging.INFO)
    logging.raiseExceptions = False
    _relay = _relay or _Relay()


def problem() -> str | None:
    """Why the operator would not see what is logged now."""
    return _relay.problem if _relay else None
