"""Settings for a node that has a duty open and a mistake in its settings: all that is still valid."""

import re
import sqlite3
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from verifier.errors import BadInput
from verifier.node.journal.database import open_for_reading, read_meta, require_owner
from verifier.node.journal.queries import unfinished
from verifier.node.settings import (
    DEFAULT_CONFIG,
    Settings,
    load_settings,
    merged,
    read_toml,
    read_variables,
    validate,
)
from verifier.protocol.addresses import address_text

_MAX_MISTAKES = 30
_UNKNOWN_OWNER = {"operator": address_text(bytes(20)), "chain": {"id": ""}}


def settings_to_run(path: Path | None = None, **flags: Any) -> tuple[Settings, str | None]:
    """With the mistake in them, if an open duty makes the node start despite it."""
    try:
        settings = load_settings(path, **flags)
        require_owner(_meta(settings.state_dir), settings.chain.id, settings.operator)
    except BadInput as mistake:
        if not (salvaged := salvage_settings(path, **flags)):
            raise
        with closing(open_for_reading(salvaged.state_dir)) as connection:
            if not any(record.at_risk for record in unfinished(connection)):
                raise
        return salvaged, str(mistake)
    return settings, None


def salvage_settings(path: Path | None = None, **flags: Any) -> Settings | None:
    """What is wrong takes its default, and the journal names the operator and the chain.

    None if no endpoint is left, or there is no journal.
    """
    file, variables = path or DEFAULT_CONFIG, {}
    with suppress(BadInput):
        variables = read_variables()
    try:
        values = merged(_parsable(read_toml(file).decode("utf-8-sig", "replace")), variables, flags)
        if not (settings := _valid(file, merged(values, _UNKNOWN_OWNER))):
            return None
        meta = _meta(settings.state_dir)
        chain = settings.chain.model_copy(update={"id": meta["chain_id"]})
        return settings.model_copy(update={"operator": meta["operator"], "chain": chain})
    except (BadInput, OSError, KeyError, ValueError, RecursionError):
        return None


def _meta(state_dir: Path) -> dict[str, str]:
    """Empty for a journal that cannot be read, which the start will say more about."""
    with suppress(BadInput, sqlite3.Error), closing(open_for_reading(state_dir)) as connection:
        return read_meta(connection)
    return {}


def _parsable(text: str) -> dict[str, Any]:
    """Without the lines that the parser objects to."""
    lines = text.split("\n")
    for _ in range(_MAX_MISTAKES):
        try:
            return tomllib.loads("\n".join(lines))
        except tomllib.TOMLDecodeError as error:
            place = re.search(r"at line (\d+), column \d+\)$", str(error))
            del lines[int(place[1]) - 1 if place else -1]
    return {}


def _valid(file: Path, values: dict[str, Any]) -> Settings | None:
    for _ in range(_MAX_MISTAKES):
        try:
            return validate(file, values)
        except ValidationError as error:
            _drop(values, error.errors(include_input=False, include_url=False)[0]["loc"])
    return None


def _drop(values: Any, place: tuple[int | str, ...]) -> None:
    """Remove the entry at this place, or the table that should have held it."""
    holder, name = None, None
    for step in place:
        if not (isinstance(values, dict | list) and (step in values or isinstance(step, int))):
            break
        holder, name, values = values, step, values[step]  # type: ignore[index]
    if holder is not None:
        del holder[name]  # type: ignore[arg-type]
