"""Whether this is still the chain that the journal knows. A testnet can be reset under the same id."""

from contextlib import suppress
from datetime import datetime

from verifier.errors import BadInput, Unavailable
from verifier.network.chain.client import Chain

# Block 1 tells a reset at once. A recent block stands in for it where the endpoints have pruned it.
_FIRST, _RECENT = "first_block", "recent_block"


class ChainWasReset(BadInput):
    def __init__(self, height: int) -> None:
        super().__init__(
            f"the journal is from an earlier chain of the same name, whose block {height} was another; "
            "give the new chain a state_dir of its own"
        )


def _stored(meta: dict[str, str], name: str) -> tuple[int, bytes] | None:
    height, _, digits = meta.get(name, "").partition(" ")
    return (int(height), bytes.fromhex(digits)) if digits else None


async def check_history(chain: Chain, meta: dict[str, str]) -> str | None:
    """Raises ChainWasReset only on proof. Returns the doubt, if the chain is short of the stored block."""
    recent = _stored(meta, _RECENT)
    for block in filter(None, (recent, _stored(meta, _FIRST))):
        if (is_there := await chain.has_block(*block)) is False:
            raise ChainWasReset(block[0])
        if is_there:
            return None
    if recent and await chain.height() < recent[0]:
        return f"the journal has seen block {recent[0]}; the endpoints lag, or the chain was reset"
    if not recent and "block_time" in meta:  # version 1 knew a block by its time
        with suppress(Unavailable):
            found = await chain.block(int(meta["height"]))
            if found and found.time != datetime.fromisoformat(meta["block_time"]):
                raise ChainWasReset(found.height)
    return None


async def blocks_to_store(chain: Chain, meta: dict[str, str]) -> dict[str, str]:
    """Each is asked for by its height, so that a false claim about the latest block is never stored."""
    heights = {_RECENT: chain.firm_height} | ({} if _FIRST in meta else {_FIRST: 1})
    found = {}
    for name, height in heights.items():
        with suppress(Unavailable):
            if height and (block := await chain.block(height)):
                found[name] = f"{block.height} {block.hash.hex()}"
    return found
