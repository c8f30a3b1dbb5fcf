"""MERKLE_ROOT_V1 and MMR_ROOT_V1, and the opening of one Merkle leaf."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np

from verifier.protocol.framing import digest, tag, u64
from verifier.protocol.layouts import HASH, Hashes


def as_hashes(digests: Sequence[bytes]) -> Hashes:
    if any(len(item) != 32 for item in digests):
        raise ValueError("a Merkle leaf is a hash of 32 bytes")
    return np.frombuffer(b"".join(digests), HASH)


def _prefix(tree: str, step: str, domain: str) -> bytes:
    return f"TRUEOPEN_{tree}_{step}_V1".encode() + tag(domain)


def _levels(tree: str, domain: str, level: list[bytes]) -> Iterator[list[bytes]]:
    """Pair neighbours, moving an unpaired last node up unchanged, until one is left.

    That builds a perfect subtree for each set bit of the count and joins them from the right,
    so it is the MMR's shape too.
    """
    node = _prefix(tree, "NODE", domain)
    level = level or [digest(_prefix(tree, "EMPTY", domain))]
    yield level
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [sha256(node + left + right).digest() for left, right in pairs] + level[len(level) & ~1 :]
        yield level


def _merkle_levels(domain: str, leaves: Hashes) -> Iterator[list[bytes]]:
    prefix = _prefix("MERKLE", "LEAF", domain)
    return _levels("MERKLE", domain, [sha256(prefix + leaf).digest() for leaf in leaves.tolist()])


def merkle_root(domain: str, leaves: Hashes) -> bytes:
    *_, (root,) = _merkle_levels(domain, leaves)
    return root


def mmr_root(domain: str, leaves: Sequence[bytes]) -> bytes:
    prefix = _prefix("MMR", "LEAF", domain)
    hashed = [digest(prefix + u64(index) + u64(len(leaf)) + leaf) for index, leaf in enumerate(leaves)]
    *_, (root,) = _levels("MMR", domain, hashed)
    return root


def merkle_path(domain: str, leaves: Hashes, index: int) -> list[bytes]:
    """The siblings of one leaf, from the bottom up. An unpaired node has none."""
    siblings = (((index >> height) ^ 1, level) for height, level in enumerate(_merkle_levels(domain, leaves)))
    return [level[sibling] for sibling, level in siblings if sibling < len(level)]


def root_from_path(domain: str, leaf: bytes, index: int, count: int, path: Sequence[bytes]) -> bytes | None:
    """The root that a path leads to, or None if it does not fit that place in a tree of `count` leaves."""
    if not 0 <= index < count:
        return None
    paired = [h for h in range((count - 1).bit_length()) if (index >> h) ^ 1 <= (count - 1) >> h]
    if len(paired) != len(path):
        return None
    node = digest(_prefix("MERKLE", "LEAF", domain) + leaf)
    for height, sibling in zip(paired, path, strict=True):
        pair = sibling + node if (index >> height) & 1 else node + sibling
        node = digest(_prefix("MERKLE", "NODE", domain) + pair)
    return node
