"""One position of a result with its three Merkle paths, so that a single token can be disputed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from verifier.audit.evidence import Exhibit
from verifier.audit.recompute import expect_worker_root
from verifier.audit.rows import NotApplicable, Rows, expect, expect_equal
from verifier.errors import BadInput, InvalidEvidence
from verifier.protocol.comparison import Comparison
from verifier.protocol.layouts import Hashes
from verifier.protocol.metric_tree import METRIC_ROOT, metric_leaf_hashes
from verifier.protocol.records import U32, Hash, Items, Record
from verifier.protocol.trees import merkle_path, root_from_path
from verifier.protocol.values import SCALE, VERIFIER_VALUE_ROOT, Values, verifier_leaf_hashes
from verifier.protocol.worker_values import WORKER_VALUE_ROOT, worker_leaf_hashes
from verifier.stored import Document
from verifier.task.receipt import Receipt

I64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Leaf(Record):
    """One side's value at one position."""

    token_id: U32
    logprob_fp: I64
    rank: U32
    top: Items[tuple[U32, I64]]  # K pairs of token id and logprob, all zero unless `finite`
    missing: bool
    finite: bool

    @classmethod
    def of(cls, values: Values, position: int) -> Self:
        row = {name: array[position].tolist() for name, array in values.arrays().items()}
        top = tuple(zip(row.pop("top_ids"), row.pop("top_logprob_fp"), strict=True))
        return cls(token_id=row.pop("token_ids"), top=top, **row)

    def values(self) -> Values:
        values = Values.all_missing([self.token_id], len(self.top))
        values.top_ids[0], values.top_logprob_fp[0] = np.array(self.top, np.int64).reshape(-1, 2).T
        for name in ("logprob_fp", "rank", "missing", "finite"):
            getattr(values, name)[0] = getattr(self, name)
        return values


class Opening(Document):
    format: str = "verifier-opening"
    version: int = 1
    position: U32
    verifier: Leaf
    worker: Leaf
    verifier_path: Items[Hash]
    worker_path: Items[Hash]
    metric_path: Items[Hash]
    receipt: Receipt


def open_position(exhibit: Exhibit, position: int) -> Opening:
    receipt, ours = exhibit.receipt, exhibit.ours
    worker = exhibit.worker if receipt.uncompared is None else Values.all_missing(ours.token_ids, ours.top_k)
    if not 0 <= position < len(ours):
        raise BadInput(
            f"there is no position {position}: the result has {len(ours):,} tokens, counted from 0"
        )
    worker_leaves = worker_leaf_hashes(receipt.task.worker_scope(), worker)
    metric_leaves = metric_leaf_hashes(exhibit.binding, exhibit.comparison, receipt.verifier_value_root)
    return Opening(
        position=position,
        verifier=Leaf.of(ours, position),
        worker=Leaf.of(worker, position),
        verifier_path=merkle_path(VERIFIER_VALUE_ROOT, verifier_leaf_hashes(exhibit.scope, ours), position),
        worker_path=merkle_path(WORKER_VALUE_ROOT, worker_leaves, position),
        metric_path=merkle_path(METRIC_ROOT, metric_leaves, position),
        receipt=receipt.replace(assessment=None),  # it speaks of the other positions
    )


@dataclass(frozen=True, repr=False)
class Opened:
    opening: Opening
    exhibit: Exhibit

    @cached_property
    def ours(self) -> Values:
        return self.exhibit.require_legal(self.opening.verifier.values(), "the Verifier's")

    @cached_property
    def worker(self) -> Values:
        return self.exhibit.require_legal(self.opening.worker.values(), "the Worker's")

    @cached_property
    def comparison(self) -> Comparison:
        if self.opening.receipt.uncompared is not None:
            return self.exhibit.compare(None, self.ours)
        # A whole result must share one finite position with the Worker. A single position need not.
        worker = replace(self.worker, finite=self.worker.finite & self.ours.finite)
        return self.exhibit.compare(worker, self.ours)

    def root(self, domain: str, leaf: Hashes, path: tuple[bytes, ...]) -> bytes:
        position, count = self.opening.position, self.exhibit.receipt.task.generated_token_count
        root = root_from_path(domain, leaf.tobytes(), position, count, path)
        if root is None:
            raise InvalidEvidence("opening", f"the path does not fit position {position} of {count:,}")
        return root


FROM_OPENING: Rows[Opened] = Rows()


def _described(leaf: Leaf) -> str:
    return f"logprob {leaf.logprob_fp / SCALE:.6f}, rank {leaf.rank}" if leaf.finite else "no value"


@FROM_OPENING.add("opening_verifier", "The Verifier's value is in its value root, at this position")
def _verifier(opened: Opened) -> str:
    opening = opened.opening
    leaf = verifier_leaf_hashes(opened.exhibit.scope, opened.ours, opening.position)
    root = opened.root(VERIFIER_VALUE_ROOT, leaf, opening.verifier_path)
    expect_equal("verifier_value_root", opening.receipt.verifier_value_root, root, "the path leads to")
    return f"position {opening.position}: {_described(opening.verifier)}"


@FROM_OPENING.add("opening_worker", "The Worker's value is in its value commitment, at this position")
def _worker(opened: Opened) -> str:
    opening = opened.opening
    if opening.receipt.uncompared is not None:
        raise NotApplicable("nothing was compared, so the opening holds no value of the Worker's")
    leaf = worker_leaf_hashes(opening.receipt.task.worker_scope(), opened.worker, opening.position)
    expect_worker_root(opened.exhibit, opened.root(WORKER_VALUE_ROOT, leaf, opening.worker_path))
    return f"position {opening.position}: {_described(opening.worker)}"


@FROM_OPENING.add("opening_metric", "Comparing the two values gives a leaf of the metric root")
def _metric(opened: Opened) -> str:
    opening, receipt = opened.opening, opened.opening.receipt
    expect(opening.worker.token_id == opening.verifier.token_id, "the two sides name different tokens")
    leaves = opened.comparison
    leaf = metric_leaf_hashes(opened.exhibit.binding, leaves, receipt.verifier_value_root, opening.position)
    root = opened.root(METRIC_ROOT, leaf, opening.metric_path)
    expect_equal("metric_root", receipt.metric_root, root, "the path leads to")
    return f"difference {leaves.abs_diff_fp[0] / SCALE:.6f}" if leaves.finite[0] else "not compared"
