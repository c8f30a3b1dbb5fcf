"""The receipt: a folder with receipt.json and values.safetensors, from which anyone can audit a result."""

from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from verifier.errors import BadInput
from verifier.files import read_bounded, write_file
from verifier.models.profiles import ModelProfile
from verifier.protocol.bundles import bundle_hash
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import Verdict
from verifier.protocol.messages import ResultReceipt, VerifyCommit, result_commitment
from verifier.protocol.profile import Profile
from verifier.protocol.records import U32, U64, Address, Hash, Hex, Items, Record
from verifier.protocol.result import Result
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import Values
from verifier.stored import Document, read_document, write_document
from verifier.task.assessment.record import Assessment

RECEIPT_FILE, VALUES_FILE = "receipt.json", "values.safetensors"
MAX_VALUES_BYTES = 1 << 30
_WORKER = "worker_"


class ModelIdentity(Record):
    repo_id: str
    revision: str
    weight_digest: Hash


class Signatures(Record):
    """What a node sent on a duty."""

    service_public_key: Hex
    commit: VerifyCommit
    reveal: ResultReceipt
    commit_public_key: Hex | None = None  # if the key was rotated between the two; the other is the reveal's


class Milestone(Record):
    step: str
    time: datetime
    height: U64 | None = None


class Receipt(Document):
    format: str = "verifier-receipt"
    version: int = 2  # 2 added the ticket and `uncompared`, and holds exact differences in its leaves
    chain_id: str
    task_id: Hash
    task_hash: Hash
    verify_round: U32
    verifier_address: Address
    placeholder: bool  # made offline, by no real Verifier and with a throwaway salt
    verdict: Verdict
    summary: MetricSummary
    uncompared: str | None = None  # why nothing was compared; the REJECT then judges no value
    verifier_value_root: Hash
    salt: Hash
    commit_hash: Hash
    metric_root: Hash
    aggregate_proof_hash: Hash
    bundle_hash: Hash
    task: TaskFacts
    profile: Profile
    model: ModelIdentity
    stack: dict[str, str]
    assessment: Assessment | None = None
    signatures: Signatures | None = None
    timeline: Items[Milestone] = ()

    @classmethod
    def of(cls, facts: TaskFacts, model: ModelProfile, result: Result, salt: bytes, **rest: Any) -> Self:
        source = model.manifest.source
        return cls(
            chain_id=facts.chain_id,
            task_id=facts.task_id,
            task_hash=facts.task_hash,
            verify_round=facts.verify_round,
            verifier_address=result.scope.operator,
            verdict=result.verdict,
            summary=result.summary,
            verifier_value_root=result.value_root,
            salt=salt,
            commit_hash=result_commitment(result.scope, result.value_root, salt),
            metric_root=result.metric_root,
            aggregate_proof_hash=result.aggregate_proof_hash,
            bundle_hash=bundle_hash(result.bundle.manifest),
            task=facts,
            profile=model.profile,
            model=ModelIdentity(
                repo_id=source.repo_id,
                revision=source.revision,
                weight_digest=model.manifest.artifacts.model_weight_digest,
            ),
            **rest,
        )


def pack_values(ours: Values, worker: Values | None = None) -> bytes:
    arrays = ours.arrays()
    if worker is not None:
        arrays |= {_WORKER + name: array for name, array in worker.arrays().items()}
    # uint32 is widened, since several readers of the format cannot compute with it.
    kinds = {"uint32": "int64", "bool": "uint8"}
    return save(
        {name: np.ascontiguousarray(a, kinds.get(a.dtype.name, a.dtype.name)) for name, a in arrays.items()}
    )


def _unpack_side(arrays: dict[str, Any], prefix: str) -> Values:
    if absent := [prefix + field.name for field in fields(Values) if prefix + field.name not in arrays]:
        raise ValueError(f"it lacks {', '.join(absent)}")
    if (top_ids := arrays[prefix + "top_ids"]).ndim != 2 or not top_ids.shape[1]:
        raise ValueError(f"{prefix}top_ids is not of shape [n, K]")
    values = Values.all_missing(np.zeros(len(top_ids)), top_ids.shape[1])
    for name, array in values.arrays().items():
        stored = arrays[prefix + name]
        if stored.shape != array.shape or stored.dtype.kind not in "iu":
            raise ValueError(f"{prefix}{name} is not an integer array of shape {list(array.shape)}")
        array[...] = stored
        if (array != stored).any():
            raise ValueError(f"{prefix}{name} holds a number outside its range")
    return values


def _unpack(data: bytes, source: object, *prefixes: str) -> list[Values]:
    try:
        arrays = load(data)
        return [_unpack_side(arrays, prefix) for prefix in prefixes]
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{source} is not a valid values file: {error}") from None


def unpack_values(data: bytes, source: object) -> Values:
    return _unpack(data, source, "")[0]


def write_receipt(
    folder: Path, receipt: Receipt, ours: Values, worker: Values | None, *, durable: bool = False
) -> None:
    """`worker` is None when nothing was compared."""
    if worker is None:
        worker = Values.all_missing(ours.token_ids, ours.top_k)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(folder / VALUES_FILE, pack_values(ours, worker), durable=durable)
    write_document(receipt, folder / RECEIPT_FILE, durable=durable)


def read_receipt(folder: Path) -> Receipt:
    return read_document(Receipt, folder / RECEIPT_FILE)


def read_values(folder: Path) -> tuple[Values, Values]:
    """Ours, then the Worker's."""
    path = folder / VALUES_FILE
    ours, worker = _unpack(read_bounded(path, MAX_VALUES_BYTES), path, "", _WORKER)
    return ours, worker
