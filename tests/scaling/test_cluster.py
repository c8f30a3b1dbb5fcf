"""On a real local Ray, which is slow to start: once for the real engine, and once for scripted faults."""

import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from support import scripted
from support.scripted import KilledOnce, Scripted, is_running, request
from support.tasks import made_up_task
from support.waiting import wait_until
from verifier import Verifier
from verifier.cli.engines import chosen_engine
from verifier.engine.interface import EngineConfig
from verifier.engine.remote.cluster import ClusterEngine, Placement
from verifier.errors import BadInput, EngineFault, Unavailable

PATIENCE = 180
LOOPBACK = "0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"


def session_of(leader):
    pids = []
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        try:
            if os.getsid(pid) == leader:
                pids.append(pid)
        except ProcessLookupError:
            continue
    return pids


def listening_addresses(pids):
    held = {
        os.path.realpath(link).rpartition("/")[2]
        for pid in pids
        for link in Path(f"/proc/{pid}/fd").glob("*")
    }
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}


def test_replica_killed_in_mid_batch_changes_no_value_root(tiny_profile, tiny_verifier, tmp_path, capfd):
    random = np.random.default_rng(0)
    shared = random.integers(256, size=300).tolist()
    tasks = [
        made_up_task(
            tiny_verifier,
            prompt_ids=shared[: 300 * (index % 2)] + random.integers(256, size=1 + index).tolist(),
            generated_ids=random.integers(32, 127, size=random.integers(1, 300)).tolist(),
        )
        for index in range(40)
    ]
    expected = [verified.receipt.verifier_value_root for verified in tiny_verifier.verify_many(tasks)]

    on_ray = chosen_engine(tiny_profile, "ray", None, 2)
    doomed = partial(on_ray, build=partial(KilledOnce, on_ray.keywords["build"], tmp_path / "killed"))
    with Verifier(tiny_profile, device="cpu", engine=doomed) as verifier:
        cluster = verifier.scorer
        assert cluster.wait_ready(PATIENCE) and len(cluster.replicas) == 2
        processes = {*session_of(cluster.pid), *(replica.pid for replica in cluster.replicas)}
        addresses = listening_addresses(processes)
        assert addresses and addresses <= set(LOOPBACK)
        for pid in processes:  # as systemd does when it stops the service
            os.kill(pid, signal.SIGTERM)

        assert [verified.receipt.verifier_value_root for verified in verifier.verify_many(tasks)] == expected
        assert (tmp_path / "killed").exists()
        wait_until(lambda: cluster.restarts and len(cluster.replicas) == 2)
        assert cluster.restarts == 1
        processes |= {replica.pid for replica in cluster.replicas}
    wait_until(lambda: not any(map(is_running, processes)))
    assert not cluster.folder.exists() and capfd.readouterr().out == ""


HEAD = """
import os, pathlib, sys
from verifier.engine.remote import cluster
cluster._start_local(pathlib.Path(sys.argv[1]), 3)
import ray
print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def head_address(monkeypatch):
    """A cluster that the engine did not start, with room for three replicas."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-c", HEAD, folder], stdin=-1, stdout=-1, text=True, env=environment
        ) as head,
    ):
        address, token = head.stdout.readline().split()
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        yield address


def test_joined_cluster_routes_around_each_kind_of_fault(head_address, tmp_path, monkeypatch, caplog):
    config = EngineConfig(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        with (
            ClusterEngine(config, Placement(head_address), Scripted) as cluster,
            pytest.raises(Unavailable, match=r"cannot join.*(?i:token)"),
        ):
            cluster.wait_ready(PATIENCE)

    (tmp_path / "one-differs").touch()
    with ClusterEngine(config, Placement(head_address, 3), Scripted, hang_seconds=5) as cluster:

        def serving():
            return {replica.pid for replica in cluster.replicas}

        def scored_by(*actions):
            futures = [cluster.submit(request(action)) for action in actions]
            return {future.result(PATIENCE).rank[0] for future in futures}

        assert cluster.wait_ready(PATIENCE) and cluster.info.stack["torch"] == "new"
        assert "gets no work, because its stack differs: torch is old, not new" in caplog.text
        assert len(serving()) == 2 and scored_by(*[scripted.ANSWER] * 30) <= serving()

        with pytest.raises(BadInput, match="too long"):
            scored_by(scripted.REFUSE)
        held = cluster.submit(request(scripted.HOLD))
        wait_until((tmp_path / "holding").exists)
        held.cancel()
        wait_until((tmp_path / "cancelled").exists)

        def replaced(before):
            gone = wait_until(lambda: len(serving()) == 2 and before - serving())
            return wait_until(lambda: not any(map(is_running, gone)))

        for action in scripted.BREAK_ONCE, scripted.STALL_ONCE:
            before = serving()
            assert scored_by(action) and replaced(before)
        before = serving()
        os.kill(min(before), signal.SIGSTOP)
        assert min(before) not in scored_by(*[scripted.ANSWER] * 30) and replaced(before)

        with pytest.raises(EngineFault, match="3 replicas in turn"):
            scored_by(scripted.CRASH)
        assert scored_by(scripted.ANSWER)
