"""What a transaction offers: the endpoint's own least price, within a bound, and a wide margin of gas."""

import math
import time
from contextlib import suppress
from fractions import Fraction

from verifier.errors import Unavailable
from verifier.network.chain.client import Chain

USUAL_PRICE = Fraction(5, 1000)  # TrueOpen's figure for its main network
MAX_PRICE = Fraction(1, 10)  # on an endpoint's word. With MAX_GAS, half a USDC
PRICE_AGE_SECONDS = 60
# The last commit and the last reveal do the round's work, so one simulated as second may run as third.
GAS_MARGIN = 2
MIN_GAS, FALLBACK_GAS, MAX_GAS = 200_000, 600_000, 5_000_000


class Fees:
    def __init__(self, chain: Chain, price: float | None = None) -> None:
        self._chain = chain
        self._set_price = None if price is None else Fraction(str(price))
        self._asked_price = USUAL_PRICE
        self._asked_at = -math.inf
        self._raised_price = Fraction(0)
        self._raised_at = -math.inf
        self._least_gas: dict[str, int] = {}  # by kind of message

    async def of(self, gas: int, denom: str) -> int:
        return math.ceil(gas * await self._price(denom))

    async def problem(self, denom: str) -> str | None:
        price, asked = await self._price(denom), await self._asked(denom)
        if price >= asked:
            return None
        return f"the endpoint asks {float(asked):g} {denom} for each gas, and we offer {float(price):g}"

    def gas_limit(self, kind: str, simulated: int | None) -> int:
        wanted = GAS_MARGIN * simulated if simulated else FALLBACK_GAS
        return min(max(wanted, self._least_gas.get(kind, MIN_GAS)), MAX_GAS)

    def ran_out(self, kind: str, gas: int) -> None:
        self._least_gas[kind] = max(2 * gas, self._least_gas.get(kind, 0))

    def raise_price(self, fee: int, gas: int) -> None:
        """After a refusal or a loss. The validators may ask for more than the endpoint says."""
        self._raised_price = max(Fraction(2 * fee, gas), USUAL_PRICE)
        self._raised_at, self._asked_at = time.monotonic(), -math.inf

    async def _price(self, denom: str) -> Fraction:
        if self._set_price is not None:
            return self._set_price
        raised = self._raised_price if time.monotonic() - self._raised_at < PRICE_AGE_SECONDS else 0
        return min(max(await self._asked(denom), Fraction(raised)), MAX_PRICE)

    async def _asked(self, denom: str) -> Fraction:
        if time.monotonic() - self._asked_at >= PRICE_AGE_SECONDS:
            self._asked_at = time.monotonic()
            with suppress(Unavailable):  # many providers do not serve a node's settings
                self._asked_price = await self._chain.minimum_gas_price(denom)
        return self._asked_price
