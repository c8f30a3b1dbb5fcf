"""The `worker_values` artifact: its bytes, its strict reading, and its Merkle root."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from verifier.errors import require
from verifier.protocol.framing import u32, u64
from verifier.protocol.layouts import Array, Hashes, Layout, framed, hash_either, leaf_preimage, rows_either
from verifier.protocol.trees import merkle_root
from verifier.protocol.values import Scope, Values, top_k_layout, value_items

WORKER_VALUE_LEAF = "TRUEOPEN_PREFILL_WORKER_VALUE_LEAF_V1"
WORKER_VALUE_ROOT = "TRUEOPEN_PREFILL_WORKER_VALUE_ROOT_V1"
_CHECK = "values-format"


def _leaves(scope: Scope, top_k: int) -> tuple[Layout, Layout]:
    """A normal leaf, and the shorter one whose list is empty."""
    owner = scope.worker_items()
    return framed(*owner, *value_items(top_k_layout(top_k))), framed(*owner, *value_items(top_k_layout(0)))


def _blocks(full: Layout, empty: Layout, is_full: Array) -> Iterator[tuple[Layout, Array, Array]]:
    """Runs of leaves that share a layout: the layout, their positions, and their offsets in the artifact."""
    widths = np.where(is_full, len(full), len(empty))
    offsets = 4 + np.cumsum(widths) - widths
    for layout, mask in ((full, is_full), (empty, ~is_full)):
        positions = np.flatnonzero(mask)
        for block in layout.blocks(len(positions)):
            yield layout, positions[block], offsets[positions[block]]


def encode_worker_values(scope: Scope, values: Values) -> bytes:
    full, empty = _leaves(scope, values.top_k)
    data = np.empty(4 + np.where(values.finite, len(full), len(empty)).sum(), np.uint8)
    data[:4] = list(u32(len(values)))
    columns = values.columns()
    for layout, positions, offsets in _blocks(full, empty, values.finite):
        sliding_window_view(data, len(layout), writeable=True)[offsets] = layout.fill(columns, positions)
    return data.tobytes()


def _find_full_leaves(data: bytes, count: int, full: Layout, empty: Layout) -> Array:
    """Which leaves hold a list. Each says so in the length before it, which follows the rank."""
    require(
        4 + count * len(empty) <= len(data) <= 4 + count * len(full),
        _CHECK,
        f"{len(data)} bytes cannot hold {count} leaves",
    )
    if len(data) == 4 + count * len(full):
        return np.ones(count, bool)
    list_at = next(slot.offset for slot in empty.slots if slot.name == "rank") + 4
    no_list = u64(len(top_k_layout(0)))
    is_full = bytearray(count)
    offset = 4
    for position in range(count):
        is_full[position] = not data.startswith(no_list, offset + list_at)
        offset += len(full) if is_full[position] else len(empty)
    require(offset == len(data), _CHECK, f"the leaves end at byte {offset} of {len(data)}")
    return np.frombuffer(is_full, bool)


def decode_worker_values(scope: Scope, data: bytes, count: int, top_k: int) -> Values:
    """Accept only bytes that this Task's Worker would encode from `count` legal leaves."""
    stated = int.from_bytes(data[:4])
    require(stated == count, _CHECK, f"{count} generated tokens, but {stated} leaves")
    full, empty = _leaves(scope, top_k)
    is_full = _find_full_leaves(data, count, full, empty)
    values = Values.all_missing(np.zeros(count), top_k)
    read, expected = values.arrays(), values.columns() | {"finite": is_full}
    for layout, positions, offsets in _blocks(full, empty, is_full):
        rows = sliding_window_view(np.frombuffer(data, np.uint8), len(layout))[offsets]
        for slot in layout.slots:
            if slot.name in read:
                read[slot.name][positions] = slot.view(rows)
        differs = (layout.fill(expected, positions) != rows).any(axis=1)
        require(
            not differs.any(),
            _CHECK,
            f"leaf {positions[differs.argmax()]} is malformed, or is for another Task, Worker or position",
        )
    values.require_legal(_CHECK)
    return values


def worker_leaves(scope: Scope, values: Values) -> list[bytes]:
    return rows_either(values.finite, *_leaves(scope, values.top_k), values.columns())


def worker_leaf_hashes(scope: Scope, values: Values, first_position: int = 0) -> Hashes:
    full, empty = (leaf_preimage(WORKER_VALUE_LEAF, leaf) for leaf in _leaves(scope, values.top_k))
    return hash_either(values.finite, full, empty, values.columns(first_position))


def worker_value_root(scope: Scope, values: Values) -> bytes:
    return merkle_root(WORKER_VALUE_ROOT, worker_leaf_hashes(scope, values))
