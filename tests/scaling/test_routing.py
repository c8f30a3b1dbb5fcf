from contextlib import ExitStack

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from verifier.engine.interface import Request
from verifier.engine.remote.routing import PREFIX_STEP, REMEMBERED_STEPS, Lane, choose, prefix_keys


def work(prompt, output, *, first=0, deadline=0):
    ids = np.arange(first, first + prompt, dtype=np.uint32)
    request = Request(ids, np.zeros(output, np.uint32), 20, deadline=deadline)
    return request, prefix_keys(ids)


@given(st.lists(st.integers(1, 5000), max_size=60), st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_replicas_finish_close_together_whatever_their_rates(lengths, rates):
    seconds = dict.fromkeys(map(Lane, rates), 0)
    with ExitStack() as held:
        for length in lengths:
            lane = choose(list(seconds), *work(1, length))
            held.enter_context(lane.holding(*work(1, length)))
            seconds[lane] += (1 + length) / lane.tokens_per_second
    longest = (1 + max(lengths, default=0)) / min(rates)
    assert max(seconds.values()) <= 1.05 * (min(seconds.values()) + longest)
    assert all(lane.cost(*work(1, 0))[1] == 0 for lane in seconds)


def test_urgent_request_ignores_work_that_it_will_overtake():
    lax, pressed = lanes = Lane(1000), Lane(1000)
    with lax.holding(*work(1, 9000, deadline=50)), pressed.holding(*work(1, 1000, deadline=10)):
        assert choose(lanes, *work(1, 100, deadline=20)) is lax
        assert choose(lanes, *work(1, 100, deadline=60)) is pressed
        assert choose(lanes, *work(1, 100, deadline=5)) is pressed  # first on either, so load decides


def test_shared_prefix_attracts_until_the_queue_outweighs_it():
    cold, warm = lanes = Lane(1000), Lane(1000)
    with warm.holding(*work(2048, 10)):
        pass
    with warm.holding(*work(1, 1000)):
        assert choose(lanes, *work(2500, 10)) is warm
        assert choose(lanes, *work(2500, 10, first=1)) is cold
        with warm.holding(*work(1, 2000)):
            assert choose(lanes, *work(2500, 10)) is cold


def test_old_prefixes_are_forgotten():
    lane = Lane(1)
    for first in range(3):
        with lane.holding(*work(REMEMBERED_STEPS // 2 * PREFIX_STEP, 0, first=first)):
            pass
    assert [lane.cost(*work(PREFIX_STEP, 1, first=first))[0] for first in range(3)] == [PREFIX_STEP + 1, 1, 1]
