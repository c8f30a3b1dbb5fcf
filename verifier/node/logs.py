"""Structured logs on stderr: one event a line, as JSON or as key=value text."""

import json
import logging
import sys
from datetime import UTC, datetime

_log = logging.getLogger("verifier.node")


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


def configure(as_json: bool) -> None:
    """Text for a person at a terminal, and JSON for everything else."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json or not sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("verifier").setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full log disk must not stop a duty
