"""Which of the endpoints' heights is believed, on a clock that the test moves."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier.network.chain import heights
from verifier.network.chain.heights import FIRM_SECONDS, LEAP_SECONDS, Heights
from verifier.network.chain.views import Block

BLOCK_SECONDS = 0.5
FIRM_BLOCKS = int(FIRM_SECONDS / BLOCK_SECONDS)


class World:
    """A chain at height 2,000,000 that every endpoint has followed for a while."""

    def __init__(self, patch, *names):
        self.height, self.heights, self.names = 2_000_000 - 2 * FIRM_BLOCKS, Heights(), names
        patch.setattr(heights, "time", SimpleNamespace(time=self.now, monotonic=self.now))
        self.run(2 * FIRM_BLOCKS)

    def now(self):
        return self.height * BLOCK_SECONDS

    def block(self, lag=0, lie=0, postdate=0):
        made = datetime.fromtimestamp(self.now() - lag * BLOCK_SECONDS + postdate, UTC)
        return Block(chain_id="ours", height=self.height - lag + lie, time=made, hash=bytes(32))

    def run(self, blocks, **faults):
        """The furthest that the head was from the truth. A fault gives the arguments of `block`."""
        errors = []
        for _ in range(blocks):
            self.height += 1
            for place, name in enumerate(self.names):
                if (fault := faults.get(name, {})) == "down":
                    self.heights.forget(place)
                else:
                    self.heights.note(place, fault if isinstance(fault, Block) else self.block(**fault))
            errors.append(abs(self.heights.head.height - self.height))
            assert not self.heights.firm or self.heights.firm.height <= self.height
        return max(errors)


@pytest.mark.parametrize("liar", ["first", "second"])
@pytest.mark.parametrize(
    "fault",
    [{"lie": 1_000_000}, {"lie": 10}, {"lie": -10}, {"lie": -1_000_000}, {"lie": 600, "postdate": 300}],
)
def test_one_liar_of_two_never_moves_the_height(monkeypatch, liar, fault):
    world = World(monkeypatch, "first", "second")
    assert world.run(200, **{liar: fault}) == 0
    assert world.heights.is_doubted(world.names.index(liar))
    assert world.run(1) == 0
    assert not world.heights.is_doubted(world.names.index(liar))


@pytest.mark.parametrize("lag", [1, 5, 100_000])
def test_lagging_endpoint_holds_back_only_the_firm_height(monkeypatch, lag):
    world = World(monkeypatch, "first", "second")
    assert world.run(100, first={"lag": lag}) == 0
    assert world.heights.firm.height == world.height - lag - FIRM_BLOCKS


@pytest.mark.parametrize("lag", [5, 50])
def test_slow_clock_of_ours_does_not_favour_a_lagging_endpoint(monkeypatch, lag):
    world = World(monkeypatch, "first", "second")
    world.heights = Heights()
    monkeypatch.setattr(heights.time, "time", lambda: world.now() - 45)
    assert world.run(100, first={"lag": lag}) == 0
    assert not world.heights.is_doubted(1)


def test_stuck_endpoint_loses_its_say(monkeypatch):
    world = World(monkeypatch, "first", "second")
    assert world.run(3 * FIRM_BLOCKS, first=world.block()) == 0
    assert world.heights.firm.height == world.height - FIRM_BLOCKS


def test_only_endpoint_cannot_leap_and_its_small_lie_is_never_firm(monkeypatch):
    world = World(monkeypatch, "only")
    world.run(200, only={"lie": 1_000_000})
    assert world.heights.head.height == world.height - 200
    assert world.run(1) == 0
    assert world.run(FIRM_BLOCKS - 1, only={"lie": 100}) == 100
    assert world.run(1) == 0


def test_liar_that_spoke_first_is_outvoted_and_leaves_no_trace(monkeypatch):
    world = World(monkeypatch, "first", "second", "third")
    world.heights = Heights()
    assert world.run(2 * FIRM_BLOCKS, first={"lie": 1_000_000}) == 0
    assert world.heights.firm.height == world.height - FIRM_BLOCKS


@pytest.mark.parametrize("lie", [-1_000_000, 1_000_000])
def test_fallback_on_a_fork_has_its_way_only_while_it_is_alone(monkeypatch, lie):
    world = World(monkeypatch, "first", "second")
    world.heights = Heights()
    assert world.run(5, second={"lie": lie}) == 0
    world.run(5, first="down", second={"lie": lie})
    assert world.run(2 * FIRM_BLOCKS, second={"lie": lie}) == 0


def test_only_endpoint_that_began_far_too_low_is_believed_in_the_end(monkeypatch):
    world = World(monkeypatch, "only")
    world.heights = Heights()
    world.run(5, only={"lie": -1_000_000})
    world.run(int(LEAP_SECONDS / BLOCK_SECONDS))
    assert world.run(1) == 0


def test_chain_is_followed_after_a_long_outage(monkeypatch):
    world = World(monkeypatch, "only")
    world.heights.forget(0)
    world.height += 1_000_000
    assert world.run(1) == 0


faults = st.fixed_dictionaries(
    {"lag": st.integers(0, 50), "lie": st.integers(-(10**6), 10**6), "postdate": st.integers(-1000, 10**6)}
)


@given(st.sampled_from(["first", "second"]), st.lists(st.tuples(st.integers(1, 40), faults), max_size=4))
def test_whatever_one_endpoint_says_no_future_height_is_firm_and_the_truth_returns(liar, spells):
    with pytest.MonkeyPatch.context() as patch:
        world = World(patch, "first", "second")
        for blocks, fault in spells:
            world.run(blocks, **{liar: fault})
        assert world.run(1) == 0
