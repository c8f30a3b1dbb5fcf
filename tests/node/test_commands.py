"""The node's commands, as the processes that an operator runs."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import httpx
import pytest

from support.node import LONG, in_a_loop, rig
from support.tasks import run_verifier
from verifier.cli.common import show_table
from verifier.devnet.chain.state import Conduct
from verifier.devnet.peers import Script
from verifier.node.journal.store import Journal
from verifier.node.settings import load_settings

WAITING = LONG | {"start": False}


async def command(r, *arguments):
    done = await asyncio.to_thread(run_verifier, *arguments, "--config", r.folder.config, "--json")
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@in_a_loop
async def test_run_serves_its_endpoints_and_drains_a_raised_hand_on_sigterm(tiny_verifier, tmp_path):
    window = {"open_verify_builder_proposal_window_blocks": 50}
    async with (
        rig(tiny_verifier, tmp_path, **WAITING, **window) as r,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        arguments = (
            "-m",
            "verifier",
            "run",
            "--device",
            "cpu",
            "--weight-memory",
            "300kB",
            "--config",
            r.folder.config,
        )
        with (
            (tmp_path / "log").open("wb") as log,
            subprocess.Popen([sys.executable, *arguments], stderr=log) as node,
        ):
            try:
                while await r.folder.obstacles(client):
                    assert node.poll() is None, (tmp_path / "log").read_text()
                    await asyncio.sleep(0.1)
                assert (await client.get(f"{r.folder.metrics_url}/health")).json() == {"alive": True}
                assert "verifier_jail_count 0.0" in (await client.get(f"{r.folder.metrics_url}/metrics")).text
                r.peers[0].script = Script(delay=20)
                task_id = r.net.submit(r.task())
                await r.net.blocks()
                await r.until(lambda: r.address in r.net.chain.round(task_id, 1).hands)
                node.send_signal(signal.SIGTERM)
                assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
                assert await asyncio.to_thread(node.wait, 60) == 0
            finally:
                node.kill()
        events = [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]
        assert "are streamed from the files" in (tmp_path / "log").read_text()
        assert ("first score" in events, events[-1]) == (True, "stopped")


@in_a_loop
async def test_one_duty_by_run_task_then_every_view_of_it(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WAITING, challenge_open_window_blocks=4000) as r:
        task_id = r.assign().hex()
        await r.net.blocks()
        code, (receipt,) = await command(
            r, "run-task", task_id, "--device", "cpu", "--receipt", tmp_path / "out"
        )
        assert (code, receipt["verdict"], receipt["verifier_address"]) == (0, "PASS", r.address)
        code, (audit,) = await command(
            r,
            "audit",
            tmp_path / "out",
            "--task",
            r.settings.state_dir / "tasks" / f"{task_id}-1",
            "--strict",
        )
        assert (code, "FAIL" in {check["status"] for check in audit["checks"]}) == (0, False)

        code, (status,) = await command(r, "status", task_id[:4])
        assert (code, status["outcome"]) == (0, "revealed")
        _, (board,) = await command(r, "board")
        assert (board["duties"][0]["in_cluster"], board["workers"][0]["address"]) == (True, r.worker.address)
        assert (board["node"]["running"], board["duties"][0]["paid"]) == (False, None)
        assert await command(r, "watch", task_id[:4]) == (0, status["steps"])
        assert await command(r, "watch", "--since", status["steps"][2]["id"], "--for", "0") == (
            0,
            status["steps"][3:],
        )
        for view in ("status", "board"):
            assert task_id[:12] in run_verifier(view, "--config", r.folder.config).stdout
        assert (await command(r, "run-task", "ab" * 32))[0] == 2


@in_a_loop
async def test_watch_tells_timed_out_from_failed(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WAITING | {"start": True}) as r:
        r.engine.faults = 10**9
        task_id = r.assign()
        await r.until(lambda: r.step(task_id) == "selected")
        assert (await command(r, "watch", task_id.hex(), "--for", "0.2s"))[0] == 3
        r.skip_to(r.record(task_id).commit_deadline + 1)
        assert (await command(r, "watch", task_id.hex()))[0] == 1


@in_a_loop
async def test_doctor_starts_the_real_engine_and_passes_a_fit_node(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WAITING) as r:
        code, (report,) = await command(r, "doctor", "--device", "cpu")
    rows = {check["id"]: check["status"] for check in report["checks"]}
    assert (code, rows["device"], rows["memory"], rows["kernels"]) == (0, "WARN", "PASS", "PASS")
    assert {rows["speed"], rows["start"]} <= {"PASS", "WARN"}  # which of the two depends on this machine


@in_a_loop
async def test_a_devnet_node_moves_with_its_settings_unchanged(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WAITING) as r:
        moved = tmp_path / "moved"
        moved.mkdir()
        settings = load_settings(shutil.copy(r.folder.config, moved / "verifier.toml"))
    assert {path.parent for path in (settings.state_dir, *dict(settings.key).values())} == {moved}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run-task"], "Missing argument"),
        (["board", "--limit", "0"], "--limit"),
        (["audit", "70bf3222b0d6"], "whole Task id"),
        (["run-task", "task", "--receipt", __file__], "is a file"),
        (["devnet", "up", "--fund", "nobody"], "Bech32"),
    ],
)
def test_a_mistaken_command_names_its_cause_in_json(arguments, cause):
    done = run_verifier(*arguments, "--json")
    assert done.returncode == 2
    assert cause in json.loads(done.stdout)["error"]


def test_help_cuts_no_summary_short():
    assert "...\n" not in run_verifier("--help").stdout.partition("Commands:")[2]


def test_on_a_terminal_a_tables_last_column_wraps_under_itself(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show_table(("PASS", "every file has the hash that the manifest lists"), header=False)
    assert (
        capsys.readouterr().out.replace("\x1b[0m", "")
        == "PASS  every file has the hash\n      that the manifest lists\n"
    )


def test_a_damaged_journal_gives_an_error_and_no_traceback(tmp_path):
    with Journal(tmp_path):
        pass
    whole = (path := tmp_path / "journal.sqlite").read_bytes()
    path.write_bytes(whole[:4096].ljust(len(whole), b"\xff"))
    done = run_verifier("board", "--state-dir", tmp_path, "--json")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "journal" in json.loads(done.stdout)["error"]


def test_help_and_status_import_nothing_heavy():
    modules = "verifier.cli.app, verifier.node.journal.views, verifier.node.settings"
    probe = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "transformers", "httpx"} & set(loaded)
