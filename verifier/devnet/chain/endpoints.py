"""A full node in front of the chain, and the ways in which it can mislead. Each is read at every request."""

from collections import Counter
from dataclasses import MISSING, dataclass, field, fields
from decimal import Decimal

from verifier.devnet.chain.history import History
from verifier.devnet.chain.transactions import Transactions

USER = "operator"


@dataclass(slots=True)
class ChainFaults:
    stalled: bool = False  # no blocks; queries and broadcasts are still answered
    endpoints_down: set[int] = field(default_factory=set)  # places in `chain_urls` that reset connections
    round_2_breaks_active_tasks: bool = False  # as in the one keeper revision seen


@dataclass(slots=True, repr=False)
class Endpoint:
    history: History
    transactions: Transactions
    faults: ChainFaults  # shared by all
    url: str = field(init=False)
    requests: Counter[str] = field(default_factory=Counter)  # by route

    minimum_gas_price: Decimal = Decimal("0.005")
    lag_blocks: int = 0  # it answers with the state and the height of this long ago
    height_offset: int = 0  # it adds this to the height that it claims
    forgetful: bool = False  # it knows no Task, and then gives no height
    forget_next: int = 0  # the same, for this many queries about Tasks
    password: str | None = None  # it wants HTTP basic authentication
    delay_seconds: float = 0
    lacks_frozen_params: bool = False  # as a node on wire v0.6.0

    @property
    def url_with_password(self) -> str:
        return self.url.replace("://", f"://{USER}:{self.password}@")

    def heal(self) -> None:
        for item in fields(self):
            if item.default is not MISSING:
                setattr(self, item.name, item.default)

    def forgets(self) -> bool:
        """Whether this query about a Task gets a false "not found"."""
        once, self.forget_next = self.forget_next > 0, max(0, self.forget_next - 1)
        return once or self.forgetful
