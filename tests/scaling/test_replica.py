from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from support.scripted import request
from verifier.engine.interface import EngineInfo
from verifier.engine.remote import replica as module
from verifier.engine.remote.replica import IDLE_SECONDS, RATE_MARGIN, Replica, Status, next_pause


class Clocked:
    """An engine whose time is the test's to move."""

    info = EngineInfo(100, 4096, 256, {})

    def __init__(self):
        self.now, self.computed_tokens, self.rate, self.cached_share, self.is_stuck = 0.0, 0, 1000, 0, False

    def submit(self, request):
        future = Future()
        if not self.is_stuck:
            computed = round(request.tokens * (1 - self.cached_share))
            self.computed_tokens += computed
            self.now += computed / self.rate
            future.set_result(None)
        return future


@pytest.fixture
def engine(monkeypatch):
    engine = Clocked()
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: engine.now))
    return engine


def timed(engine):
    replica = Replica(engine)
    replica.wait_ready()
    return replica


def rate_of(replica):
    return replica.status().replicas[0].tokens_per_second / RATE_MARGIN


def test_rate_is_known_at_once_and_follows_the_engine(engine):
    replica = timed(engine)
    assert rate_of(replica) == pytest.approx(1000)
    engine.rate = 100
    for _ in range(10):
        replica.submit(request(length=999))
    assert rate_of(replica) == pytest.approx(100, rel=0.01)


def test_requests_run_before_the_warm_up_ends_and_do_not_count_towards_the_rate(engine):
    engine.warm, engine.rate = False, 10
    replica = Replica(engine)
    assert replica.submit(request()).done() and replica.status() == Status(())
    engine.warm, engine.rate = True, 1000
    assert rate_of(replica) == pytest.approx(1000)


def test_rate_counts_neither_idle_time_nor_cached_tokens(engine):
    replica = timed(engine)
    engine.now, engine.cached_share = engine.now + 100, 0.9
    replica.submit(request(length=999))
    assert rate_of(replica) == pytest.approx(1000)
    assert replica.status().replicas[0].busy_seconds == pytest.approx(0.164)


def test_idle_replica_that_once_looked_slow_recovers(engine):
    engine.rate = 10
    replica = timed(engine)
    engine.rate = 1000
    for _ in range(4):
        engine.now += IDLE_SECONDS + 1
        replica.status()
    assert rate_of(replica) == pytest.approx(1000, rel=0.01)


def test_only_pending_work_without_progress_is_a_hang(engine):
    replica = timed(engine)
    engine.now, engine.is_stuck = 200, True
    replica.submit(request())
    for _ in range(20):
        engine.now += 50
        assert replica.status().fault is None
        engine.computed_tokens += 256
        replica.status()
    engine.now += 61
    assert "no progress" in replica.status().fault


def test_slow_engine_is_given_longer(engine):
    engine.rate = 10
    replica = timed(engine)
    engine.is_stuck = True
    replica.submit(request())
    engine.now += 600
    assert replica.status().fault is None


def test_pause_doubles_up_to_a_limit_and_resets_after_steady_work():
    pauses = [0]
    for _ in range(9):
        pauses.append(next_pause(pauses[-1], 1))
    assert pauses[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30] and next_pause(30, 600) == 0.25
