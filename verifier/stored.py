"""Versioned JSON documents that users keep: Profiles, Task folders and receipts."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from verifier.errors import BadInput
from verifier.files import read_bounded, write_file
from verifier.protocol.records import Record, explain, json_value

MAX_DOCUMENT_BYTES = 4 << 20


class Document(Record):
    """Subclasses give both fields a default. They read every version from 1 up to their own."""

    format: str
    version: int

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        """For a document inside another, whose header `parse_document` does not see."""
        if not 1 <= version <= cls.model_fields["version"].default:
            raise ValueError("this release does not read that version")
        return version


class _Header(BaseModel, defer_build=True):
    format: str | None = None
    version: int | None = None


D = TypeVar("D", bound=Document)


def parse_document(kind: type[D], data: bytes, source: object) -> D:
    name, version = (kind.model_fields[field].default for field in ("format", "version"))
    try:
        content = json_value(data.decode("utf-8-sig"))
        header = _Header.model_validate(content)
        if header.format != name:
            raise BadInput(f"{source} is not a {name} file")
        if header.version not in range(1, version + 1):
            raise BadInput(
                f"{source} is {name} version {header.version}; this release reads up to version {version}"
            )
        return kind.model_validate(content)
    except UnicodeDecodeError:
        raise BadInput(f"{source} is not UTF-8 text") from None
    except ValidationError as error:
        raise BadInput(f"{source} is not a valid {name} file: {explain(error)}") from None


def read_document(kind: type[D], path: Path) -> D:
    return parse_document(kind, read_bounded(path, MAX_DOCUMENT_BYTES), path)


def write_document(document: Document, path: Path, *, durable: bool = False, mode: int = 0o600) -> None:
    write_file(path, document.model_dump_json(indent=2).encode() + b"\n", durable=durable, mode=mode)
