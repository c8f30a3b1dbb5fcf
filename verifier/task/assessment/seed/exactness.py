"""How often tokens replay exactly, which shows cheaper weights even under forged logprobs.

An honest engine flips a close race now and then, and a quantised model flips wider ones. A race's lead is
fixed before its token is, so a bet on the flip is fair whatever came before, and the bets multiply.
"""

import numpy as np
from pydantic import FiniteFloat

from verifier.protocol.layouts import Array
from verifier.protocol.records import Record

CHEAPER = np.array([1.6, 3.0])  # the bets: a Worker's noise is this many times the honest bound
ANY_FLIP = 3e-4  # what honest noise may flip however wide the lead, so that a spike cannot convict


class Exactness(Record):
    """One Task's greedy or replayed tokens, for its Worker's record."""

    tokens: int
    exact: int  # how many of them our logits give too
    evidence: FiniteFloat  # a log e-value, that the others are too many for honest noise
    is_conclusive: bool  # no honest way of sampling, such as speculation, flips tokens here
    request: str  # a short digest of the prompt and the seed


def _flip_chance(lead: Array, scale: Array | float) -> Array:
    odds = np.exp(-lead / scale)
    return np.asarray(odds / (1 + odds) + ANY_FLIP)


def flip_evidence(lead: Array, is_flipped: Array, scale: float) -> float:
    """A log e-value against noise of this scale or less, from likelihood ratios that rise with a flip."""
    honest, cheaper = _flip_chance(lead, scale), _flip_chance(lead, scale * CHEAPER[:, None])
    bets = np.log(np.where(is_flipped, cheaper / honest, (1 - cheaper) / (1 - honest))).sum(axis=1)
    return float(np.logaddexp.reduce(bets) - np.log(len(CHEAPER)))
