import json
import os
import signal
import subprocess
import sys
from concurrent.futures import wait

import numpy as np
import pytest

from support.scripted import BREAK, CRASH, HOLD, REFUSE, SHOUT, Scripted, is_running, request
from support.waiting import wait_until
from verifier.engine.interface import EngineConfig
from verifier.engine.remote.supervised import SupervisedEngine
from verifier.errors import BadInput, EngineFault

PATIENCE = 90


@pytest.fixture
def engine(tmp_path):
    with SupervisedEngine(EngineConfig(tmp_path), Scripted) as engine:
        assert engine.wait_ready(PATIENCE)
        yield engine


def scored_by(engine):
    return engine.submit(request()).result(PATIENCE).rank[0]


def test_requests_wait_for_the_load(tmp_path):
    (tmp_path / "pause").touch()
    with SupervisedEngine(EngineConfig(tmp_path), Scripted) as engine:
        future, unwanted = engine.submit(request()), engine.submit(request(CRASH))
        assert unwanted.cancel()
        assert not engine.wait_ready(0.05) and not future.done() and engine.tokens_per_second == 0
        (tmp_path / "pause").unlink()
        assert future.result(PATIENCE).rank[0] == engine.pid != os.getpid()
        assert engine.wait_ready() and engine.tokens_per_second > 0 and engine.info.vocab_size == 100
        assert scored_by(engine) and engine.restarts == 0


def test_failed_load_is_raised_and_tried_again(tmp_path):
    (tmp_path / "unloadable").touch()
    with SupervisedEngine(EngineConfig(tmp_path), Scripted) as engine:
        with pytest.raises(EngineFault, match="weights are missing"):
            engine.submit(request()).result(PATIENCE)
        for blocking in (lambda: engine.info, engine.wait_ready):
            with pytest.raises(BadInput, match="weights are missing"):
                blocking()
        (tmp_path / "unloadable").unlink()
        wait_until(lambda: engine.ready)
        assert engine.info.vocab_size == 100


def test_large_messages_both_ways_neither_block_nor_deadlock(engine):
    os.kill(engine.pid, signal.SIGSTOP)  # so nothing drains the socket while we submit
    futures = [engine.submit(request(length=300_000 + extra)) for extra in range(12)]
    os.kill(engine.pid, signal.SIGCONT)
    for extra, future in enumerate(futures):
        assert np.array_equal(future.result(PATIENCE).top_ids[:, 1], np.arange(300_000 + extra))


@pytest.mark.parametrize(("action", "reason"), [(CRASH, "status 3"), (BREAK, "device error")])
def test_fault_fails_what_is_in_flight_and_restarts(engine, tmp_path, caplog, action, reason):
    first = engine.pid
    for future in engine.submit(request(HOLD)), engine.submit(request(action)):
        with pytest.raises(EngineFault, match=reason):
            future.result(PATIENCE)
    assert scored_by(engine) == engine.pid != first
    assert engine.restarts == 1 and not is_running(first)
    assert any(record.levelname == "ERROR" and reason in record.message for record in caplog.records)
    device, _ = json.loads((tmp_path / f"loading-{engine.pid}").read_text())
    assert device == "cpu"  # the first load's choice, where that was given none


@pytest.mark.parametrize("frozen", [False, True])
def test_hang_is_cut_short(tmp_path, frozen):
    with SupervisedEngine(EngineConfig(tmp_path), Scripted, hang_seconds=3) as engine:
        engine.wait_ready()
        first = scored_by(engine)
        if frozen:
            os.kill(first, signal.SIGSTOP)
        with pytest.raises(EngineFault, match="silent" if frozen else "progress|silent"):
            engine.submit(request(HOLD)).result(PATIENCE)
        assert scored_by(engine) != first and not is_running(first)


def test_refused_request_fails_alone(engine):
    with pytest.raises(BadInput, match="too long"):
        engine.submit(request(REFUSE)).result(PATIENCE)
    assert scored_by(engine) and engine.restarts == 0


def test_cancellation_reaches_the_child(engine, tmp_path):
    future = engine.submit(request(HOLD))
    wait_until((tmp_path / "holding").exists)
    assert future.cancel() and wait([future], PATIENCE).done
    wait_until((tmp_path / "cancelled").exists)


def test_child_outlasts_the_signals_that_drain_the_node(tmp_path):
    with SupervisedEngine(EngineConfig(tmp_path), Scripted) as engine:
        pid = wait_until(lambda: engine.pid)
        for _ in "starting", "serving":
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGINT)
            assert scored_by(engine) == pid


def test_child_logs_through_the_node_and_sees_none_of_its_settings(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setenv("VERIFIER_PASSWORD", "secret")
    with SupervisedEngine(EngineConfig(tmp_path), Scripted) as engine:
        engine.submit(request(SHOUT)).result(PATIENCE)
        assert "VERIFIER_PASSWORD" not in (tmp_path / f"loading-{engine.pid}").read_text()
    assert ("verifier.engine.batching.loop", 30, "Out of memory at 64") in caplog.record_tuples
    assert tuple(capfd.readouterr()) == ("", "on stdout\n")


def test_close_fails_what_is_pending_and_ends_the_child(engine):
    pid, held = engine.pid, engine.submit(request(HOLD))
    engine.close()
    for future in held, engine.submit(request()):
        with pytest.raises(EngineFault, match="closed"):
            future.result(0)
    assert not is_running(pid) and not engine.ready and engine.restarts == 0


def test_loading_child_dies_with_a_killed_parent_that_imported_neither_torch_nor_ray(tmp_path):
    (tmp_path / "pause").touch()
    script = f"""
import pathlib, sys
sys.path[:] = {sys.path!r}
from support.scripted import Scripted
from verifier.engine.factory import EngineConfig, SupervisedEngine, engine_factory
engine_factory("ray", print)
SupervisedEngine(EngineConfig(pathlib.Path({str(tmp_path)!r})), Scripted)
print(sorted({{"torch", "ray"}} & set(sys.modules)), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as parent:
        assert parent.stdout.readline() == b"[]\n"
        (loading,) = wait_until(lambda: list(tmp_path.glob("loading-*")))
        parent.kill()
    wait_until(lambda: not is_running(loading.name.removeprefix("loading-")))
