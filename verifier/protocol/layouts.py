"""Frames for a whole array at once.

Leaves of one kind have the same length and differ only in a few fixed places. A Layout is their
common bytes with those places named, so NumPy fills a column at a time and Python only calls SHA-256.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from verifier.protocol.framing import u32, u64

Array = NDArray[Any]
Rows = NDArray[np.uint8]  # [n, width]
Hashes = NDArray[np.void]  # [n], of dtype HASH

HASH = np.dtype("V32")
_BLOCK_BYTES = 1 << 19  # rows are built and hashed while they are still in the CPU's cache


@dataclass(frozen=True)
class Slot:
    """A column's place in a row. With `repeats` it is a [n, repeats] column, `stride` bytes apart."""

    name: str
    dtype: np.dtype[Any]
    offset: int = 0
    repeats: int | None = None
    stride: int = 0

    def view(self, rows: Rows) -> Array:
        shape, strides = [len(rows)], [rows.shape[1]]
        if self.repeats is not None:
            shape, strides = [*shape, self.repeats], [*strides, self.stride]
        return np.ndarray(shape, self.dtype, rows, self.offset, strides)


@dataclass(frozen=True)
class Layout:
    template: bytes
    slots: tuple[Slot, ...] = ()

    def __len__(self) -> int:
        return len(self.template)

    @cached_property
    def _row(self) -> Rows:
        return np.frombuffer(self.template, np.uint8)

    def blocks(self, count: int) -> Iterator[slice]:
        step = max(1, _BLOCK_BYTES // len(self))
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def fill(self, columns: dict[str, Array], chosen: slice | Array) -> Rows:
        """The chosen rows of the columns, of which there is at least one, as bytes."""
        picked = [columns[slot.name][chosen] for slot in self.slots]
        rows = np.empty((len(picked[0]), len(self)), np.uint8)
        rows[:] = self._row
        for slot, column in zip(self.slots, picked, strict=True):
            slot.view(rows)[...] = column
        return rows

    def rows(self, columns: dict[str, Array], chosen: slice | Array) -> list[bytes]:
        rows: list[bytes] = self.fill(columns, chosen).view(f"V{len(self)}").ravel().tolist()
        return rows

    def hash(self, columns: dict[str, Array]) -> Hashes:
        """The SHA-256 of each row."""
        digests = []
        for block in self.blocks(len(columns[self.slots[0].name])):
            digests.append(b"".join([sha256(row).digest() for row in self.rows(columns, block)]))
        return np.frombuffer(b"".join(digests), HASH)


def column(name: str, dtype: str | np.dtype[Any]) -> Layout:
    kind = np.dtype(dtype)
    return Layout(bytes(kind.itemsize), (Slot(name, kind),))


def joined(*parts: bytes | Layout) -> Layout:
    template = b""
    slots: list[Slot] = []
    for part in parts:
        if isinstance(part, Layout):
            slots += [
                Slot(s.name, s.dtype, s.offset + len(template), s.repeats, s.stride) for s in part.slots
            ]
        template += part.template if isinstance(part, Layout) else part
    return Layout(template, tuple(slots))


def framed(*items: bytes | Layout) -> Layout:
    """`framing.frame`, over items that may hold columns."""
    return joined(*(part for item in items for part in (u64(len(item)), item)))


def framed_repeats(element: Layout, count: int) -> Layout:
    """`framing.repeated`, over `count` elements whose columns are [n, count]."""
    one = framed(element)
    slots = tuple(Slot(slot.name, slot.dtype, slot.offset, count, len(one)) for slot in one.slots if count)
    return joined(framed(u32(count)), Layout(one.template * count, slots))


def leaf_preimage(domain: str, leaf: Layout) -> Layout:
    """What is hashed for a leaf of any of the three trees."""
    return framed(domain.encode(), u32(1), leaf)


def rows_either(choice: Array, if_true: Layout, if_false: Layout, columns: dict[str, Array]) -> list[bytes]:
    """Each row's bytes in one of two layouts, as the boolean `choice` says."""
    rows = {
        is_true: iter(layout.rows(columns, choice == is_true) if is_true in choice else ())
        for is_true, layout in ((True, if_true), (False, if_false))
    }
    return [next(rows[is_true]) for is_true in choice.tolist()]


def hash_either(choice: Array, if_true: Layout, if_false: Layout, columns: dict[str, Array]) -> Hashes:
    """Hash each row in one of two layouts, as the boolean `choice` says."""
    if choice.all():
        return if_true.hash(columns)
    hashes = np.empty(len(choice), HASH)
    for mask, layout in ((choice, if_true), (~choice, if_false)):
        if layout.slots:
            hashes[mask] = layout.hash({slot.name: columns[slot.name][mask] for slot in layout.slots})
        else:
            hashes[mask] = np.void(sha256(layout.template).digest())
    return hashes
