"""The generators behind engines' noise, evaluated only where a token needs them."""

from typing import Any

import numpy as np

from verifier.protocol.layouts import Array

LOW = 0xFFFFFFFF


def philox(key: Any, counter: Any, stream: Any = 0) -> tuple[Array, Array]:
    """The first two words of Philox4x32-10, for a counter of (counter, 0, stream, 0)."""
    key, a, c = (np.asarray(word, np.uint64) for word in (key, counter, stream))
    b = d = np.zeros((), np.uint64)
    key_low, key_high = key & LOW, key >> 32
    for step in range(10):
        left, right = c * 0xCD9E8D57, a * 0xD2511F53
        a, c = (
            (left >> 32) ^ b ^ (key_low + step * 0x9E3779B9),
            (right >> 32) ^ d ^ (key_high + step * 0xBB67AE85),
        )
        a, b, c, d = a & LOW, left, c & LOW, right
    return a, b & LOW


def murmur(*words: Any) -> Array:
    """MurmurHash3's 32-bit hash of little-endian words, with seed 0."""

    def rotated(x: Array, bits: int) -> Array:
        return np.asarray((x << bits) | (x >> (32 - bits)))

    state: Array = np.zeros(1, np.uint32)
    for word in words:
        block = rotated(np.atleast_1d(word).astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state ^ block, 13) * 5 + 0xE6546B64
    state ^= 4 * len(words)
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return np.asarray(state ^ (state >> 16))


def twister(seed: int) -> np.random.MT19937:
    """C++'s `std::mt19937(seed)`, which only NumPy's older interface seeds in the same way."""
    generator = np.random.MT19937(0)
    np.random.RandomState(generator).seed(seed & LOW)
    return generator
