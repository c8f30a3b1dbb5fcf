"""Per-position values in fixed point, and the leaves and roots that commit to them."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from verifier.errors import require
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import u32
from verifier.protocol.layouts import (
    HASH,
    Array,
    Hashes,
    Layout,
    column,
    framed,
    framed_repeats,
    hash_either,
    leaf_preimage,
)
from verifier.protocol.records import U32, Address, Hash, Record
from verifier.protocol.trees import merkle_root

SCALE = 1_000_000
VERIFIER_VALUE_LEAF = "TRUEOPEN_PREFILL_VERIFIER_VALUE_LEAF_V1"
VERIFIER_VALUE_ROOT = "TRUEOPEN_PREFILL_VERIFIER_VALUE_ROOT_V1"


def to_fixed_point(numbers: ArrayLike) -> NDArray[np.int64]:
    """Millionths, with halves rounded away from zero (NumPy's own rounding goes to even).

    The numbers are finite. One too large for int64 saturates.
    """
    scaled = np.clip(np.asarray(numbers, np.float64), -9.2e12, 9.2e12) * SCALE
    whole = np.trunc(scaled)
    return np.asarray(whole + np.trunc(2 * (scaled - whole)), np.int64)


class Scope(Record):
    """Whose values these are, and for which Task and round. A Worker's round is always 1."""

    chain_id: str
    task_id: Hash
    task_hash: Hash
    verify_round: U32
    operator: Address

    def task_items(self) -> tuple[bytes, bytes, bytes]:
        return self.chain_id.encode(), self.task_id, self.task_hash

    def worker_items(self) -> tuple[bytes, ...]:
        return *self.task_items(), address_bytes(self.operator)

    def round_items(self) -> tuple[bytes, ...]:
        return *self.task_items(), u32(self.verify_round), address_bytes(self.operator)


@dataclass(frozen=True, eq=False, repr=False)
class Values:
    """One side's values. A row that is not `finite` is zero apart from its token id."""

    token_ids: NDArray[np.uint32]  # [n]
    logprob_fp: NDArray[np.int64]  # [n]
    rank: NDArray[np.uint32]  # [n]: 1..K, or 0 outside the top K
    top_ids: NDArray[np.uint32]  # [n, K]
    top_logprob_fp: NDArray[np.int64]  # [n, K]
    missing: NDArray[np.bool_]  # [n]
    finite: NDArray[np.bool_]  # [n]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def top_k(self) -> int:
        return int(self.top_ids.shape[1])

    @classmethod
    def all_missing(cls, token_ids: ArrayLike, top_k: int) -> Self:
        ids = np.array(token_ids, np.uint32)
        n = len(ids)
        top = np.zeros((n, top_k), np.uint32), np.zeros((n, top_k), np.int64)
        return cls(
            ids, np.zeros(n, np.int64), np.zeros(n, np.uint32), *top, np.ones(n, bool), np.zeros(n, bool)
        )

    @classmethod
    def from_logprobs(
        cls, token_ids: Array, logprob: Array, rank: Array, top_ids: Array, top_logprob: Array, missing: Array
    ) -> Self:
        """Round real logprobs. A row that holds a NaN or an infinity becomes non-finite."""
        top_k = top_ids.shape[1]
        finite = ~missing & np.isfinite(logprob) & np.isfinite(top_logprob).all(axis=1)
        return cls(
            token_ids=token_ids.astype(np.uint32),
            logprob_fp=to_fixed_point(np.where(finite, logprob, 0)),
            rank=np.where(finite & (rank <= top_k), rank, 0).astype(np.uint32),
            top_ids=np.where(finite[:, None], top_ids, 0).astype(np.uint32),
            top_logprob_fp=to_fixed_point(np.where(finite[:, None], top_logprob, 0)),
            missing=missing,
            finite=finite,
        )

    def arrays(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def rows(self, chosen: slice | Array) -> Self:
        return type(self)(**{name: array[chosen] for name, array in self.arrays().items()})

    def columns(self, first_position: int = 0) -> dict[str, Array]:
        return self.arrays() | {"position": np.arange(first_position, first_position + len(self))}

    def require_legal(self, check: str) -> None:
        """Each row is normal, missing or non-finite. Order and signs within a row are not restricted."""
        ordered = np.sort(self.top_ids, axis=1)
        blank = ~self.finite
        filled = (self.logprob_fp != 0) | (self.rank != 0)
        filled[blank] |= self.top_ids[blank].any(axis=1) | self.top_logprob_fp[blank].any(axis=1)
        for wrong, problem in (
            (self.missing & self.finite, "is both missing and finite"),
            (self.rank > self.top_k, f"has a rank above K = {self.top_k}"),
            (self.finite & (ordered[:, 1:] == ordered[:, :-1]).any(axis=1), "repeats a token in its top K"),
            (blank & filled, "is not finite, yet holds a value"),
        ):
            require(not wrong.any(), check, f"position {wrong.argmax() if wrong.any() else 0} {problem}")


@lru_cache
def top_k_layout(top_k: int) -> Layout:
    return framed_repeats(framed(column("top_ids", ">u4"), column("top_logprob_fp", ">i8")), top_k)


def value_items(top_k: Layout) -> tuple[Layout, ...]:
    """The items that close both sides' leaves. The Worker's hold the top K, and the Verifier's its hash."""
    numbers = ("position", ">u4"), ("token_ids", ">u4"), ("logprob_fp", ">i8"), ("rank", ">u4")
    return *(column(*number) for number in numbers), top_k, column("missing", "u1"), column("finite", "u1")


def top_k_hashes(values: Values) -> Hashes:
    full, empty = (framed(b"TRUEOPEN_PREFILL_VERIFIER_TOPK_V1", top_k_layout(k)) for k in (values.top_k, 0))
    return hash_either(values.finite, full, empty, values.arrays())


def _verifier_leaf(scope: Scope, values: Values, first_position: int) -> tuple[Layout, dict[str, Array]]:
    layout = framed(*scope.round_items(), *value_items(column("top_k_hash", HASH)))
    return layout, values.columns(first_position) | {"top_k_hash": top_k_hashes(values)}


def verifier_leaves(scope: Scope, values: Values) -> list[bytes]:
    layout, columns = _verifier_leaf(scope, values, 0)
    return layout.rows(columns, slice(None)) if len(values) else []


def verifier_leaf_hashes(scope: Scope, values: Values, first_position: int = 0) -> Hashes:
    layout, columns = _verifier_leaf(scope, values, first_position)
    return leaf_preimage(VERIFIER_VALUE_LEAF, layout).hash(columns)


def verifier_value_root(scope: Scope, values: Values) -> bytes:
    return merkle_root(VERIFIER_VALUE_ROOT, verifier_leaf_hashes(scope, values))
