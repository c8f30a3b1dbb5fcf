"""Names for a sequence's prefixes, by which the prefix cache and the router both recognise them."""

import hashlib

from verifier.engine.interface import Ids


def prefix_digests(ids: Ids, step: int) -> list[bytes]:
    """For each whole step of tokens, a digest of every token up to its end."""
    digest, digests = hashlib.sha256(), []
    for stop in range(step, len(ids) + 1, step):
        digest.update(ids[stop - step : stop].tobytes())
        digests.append(digest.digest())
    return digests
