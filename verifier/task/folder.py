"""The Task folder: each object byte for byte as Builders serve it, and the chain's facts."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from verifier.errors import BadInput, require
from verifier.files import cache_dir, read_bounded, write_file
from verifier.models.profiles import ModelProfile, find_bundled, load_profile
from verifier.protocol.bundles import ARTIFACT_IDS, MAX_MANIFEST_BYTES, Bundle
from verifier.protocol.facts import TaskFacts
from verifier.protocol.generation import MAX_PARAMS_BYTES
from verifier.protocol.profile import EvidenceKind, Profile
from verifier.protocol.records import U32, Hex, Items
from verifier.protocol.worker import InferReceipt
from verifier.stored import MAX_DOCUMENT_BYTES, Document, read_document, write_document
from verifier.task.checks import MAX_INPUT_BYTES, TOKENS, VALUES, check_facts
from verifier.task.data import Output, TaskData

_BUNDLE_FOLDERS = {TOKENS: "tokens", VALUES: "values"}


class TaskFile(Document):
    format: str = "verifier-task"
    version: int = 2  # 2 added dispatch_ticket_hash
    facts: TaskFacts
    output_chunk_lengths: Items[U32]
    infer_receipt: InferReceipt | None = None
    worker_public_key: Hex | None = None


def _location_file(model: ModelProfile) -> Path:
    """A Task folder is handed to others, so where this machine keeps its model is noted in the cache."""
    return cache_dir() / "models" / model.profile.manifest_hash.hex()


def _located(model: ModelProfile) -> ModelProfile:
    with suppress(OSError):
        noted = Path(os.fsdecode(_location_file(model).read_bytes()))
        if not model.model_dir and noted.is_dir():
            return replace(model, model_dir=noted)
    return model


def write_task(folder: Path, task: TaskData, model: ModelProfile) -> None:
    """task.json is written last, so a folder that has one is whole. No path of this machine goes in."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace(model, model_dir=None).save(folder / "profile", mode=0o600)
    if model.model_dir:
        with suppress(OSError):  # then --model names it
            write_file(_location_file(model), os.fsencode(model.model_dir.resolve()))
    if task.input is not None:
        write_file(folder / "input", task.input)
    write_file(folder / "output", task.output.data)
    for kind, bundle in ((TOKENS, task.tokens), (VALUES, task.values)):
        for name, data in {"manifest.json": bundle.manifest, **bundle.artifacts}.items():
            write_file(folder / _BUNDLE_FOLDERS[kind] / name, data)
    document = TaskFile(
        facts=task.facts,
        output_chunk_lengths=task.output.chunk_lengths,
        infer_receipt=task.output.receipt,
        worker_public_key=task.worker_public_key,
    )
    write_document(document, folder / "task.json")


def _require_task_folder(folder: Path) -> None:
    if not (folder / "task.json").is_file():
        raise BadInput(f"{folder} is not a Task folder: it has no task.json")


def task_profile(folder: Path, known: dict[bytes, ModelProfile]) -> ModelProfile:
    """The Profile that the folder states. A bundled one with the same settings takes its place.

    `known` remembers those already read, since many Tasks share one.
    """
    _require_task_folder(folder)
    names = "profile.json", "manifest.json"
    key = b"".join(read_bounded(folder / "profile" / name, MAX_DOCUMENT_BYTES) for name in names)
    if key not in known:
        stated = load_profile(folder / "profile")
        bundled = find_bundled(stated.profile.manifest_hash)
        known[key] = _located(bundled if bundled and bundled.profile == stated.profile else stated)
    return known[key]


def _read_object(folder: Path, name: str, limit: int) -> bytes:
    path = folder / name
    require(path.is_file(), "object-missing", f"the Task folder has no {name}")
    size = path.stat().st_size
    require(size <= limit, "size-limit", f"{name} has {size:,} bytes, but can have at most {limit:,}")
    return read_bounded(path, limit)


def _read_bundle(folder: Path, facts: TaskFacts, kind: EvidenceKind) -> Bundle:
    prefix, limit = _BUNDLE_FOLDERS[kind], max(facts.commitment(kind).encoded_size_bytes, MAX_PARAMS_BYTES)
    manifest = _read_object(folder, f"{prefix}/manifest.json", MAX_MANIFEST_BYTES)
    return Bundle(
        manifest, {name: _read_object(folder, f"{prefix}/{name}", limit) for name in ARTIFACT_IDS[kind]}
    )


def read_task(folder: Path, profile: Profile) -> TaskData:
    """No object is read past its committed size. The contents are not yet checked."""
    _require_task_folder(folder)
    stored = read_document(TaskFile, folder / "task.json")
    facts = stored.facts
    check_facts(facts, profile)
    output = _read_object(folder, "output", facts.output_size_bytes)
    return TaskData(
        facts=facts,
        input=_read_object(folder, "input", MAX_INPUT_BYTES) if (folder / "input").exists() else None,
        output=Output(output, stored.output_chunk_lengths, stored.infer_receipt),
        tokens=_read_bundle(folder, facts, TOKENS),
        values=_read_bundle(folder, facts, VALUES),
        worker_public_key=stored.worker_public_key,
    )
