"""An operator from its first coin to leaving, through the command line alone, on `devnet up`."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
from typer.testing import CliRunner

from support.waiting import PATIENCE_SECONDS, wait_until
from verifier.cli.app import app
from verifier.errors import BadInput
from verifier.network import keystore

USDC = 1_000_000
# No window is near on a busy machine, and the long waits are skipped. A duty pays more than a claim costs.
PARAMS = {
    "epoch_length_blocks": 3000,
    "open_verify_builder_proposal_window_blocks": 25,
    "commit_window_blocks": 1000,
    "reveal_window_blocks": 500,
    "challenge_open_window_blocks": 500,
    "service_unbonding_period_blocks": 2000,
    "price_bid": 100_000 * USDC,
}
TO_SETTLEMENT = 520
SETTINGS = """
operator = "{operator}"
chain = {{ id = "{chain_id}", endpoints = {endpoints} }}
metrics = {{ port = 0 }}
engine = {{ device = "cpu" }}

[[profiles]]
model_id = "{model_id}"
version = 1
manifest = "{profile}"
model_dir = "{model_dir}"
"""


def verifier(command, exit_code=0):
    """In this process, which spares each short command its imports."""
    done = CliRunner().invoke(app, f"{command} --json", catch_exceptions=False)
    assert done.exit_code == exit_code, done.output
    return json.loads(done.stdout)


def operator(command, key="operator.json"):
    return verifier(f"operator {command} --key {key}" + " --yes" * (command != "status"))


def soon(holds):
    """With a pause, since each look is a whole command."""
    return wait_until(lambda: holds() or time.sleep(0.1))


def duty(task_id):
    with suppress(BadInput):  # until the node has heard of it
        return verifier(f"status {task_id}")
    return {}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a command as a process of its own, whose stderr goes to a log."""
    monkeypatch.setattr(keystore, "SCRYPT_COST", 16)
    monkeypatch.setenv(keystore.PASSWORD_VARIABLE, "word")
    monkeypatch.chdir(tmp_path)

    def start(command, log):
        arguments = [sys.executable, "-m", "verifier", *command.split(), "--json"]
        stderr = stack.enter_context((tmp_path / log).open("a"))
        process = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=stderr))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def test_whole_life(start, tiny_profile, tmp_path):
    changes = " ".join(f"--set {name}={value}" for name, value in PARAMS.items())
    devnet = start(
        f"devnet up --profile {tiny_profile.folder} --dir net --tasks 0 --block-seconds 0.1 {changes}",
        "net.log",
    )
    net = json.loads(devnet.stdout.readline())

    def control(command):
        return verifier(f"devnet {command} --chain {net['chain'][0]}")

    def is_ready():
        assert node.poll() is None, (tmp_path / "node.log").read_text()
        with suppress(BadInput):  # until it has made its journal
            view = verifier("board")["node"]
            return view["running"] and not view["stale"] and not view["obstacles"]

    def selected(options=""):
        """A hand may be too late on a busy machine, and then the Task draws nobody."""

        def order():
            done = CliRunner().invoke(app, f"devnet order --chain {net['chain'][0]} {options} --json")
            return done.exit_code == 0 and json.loads(done.stdout)

        placed = soon(lambda: is_ready() and order())
        assert placed["selected"] == [address]
        return placed

    def served(task_id):
        soon(lambda: duty(task_id).get("round_verdict"))
        assert (duty(task_id)["outcome"], duty(task_id)["round_verdict"]) == ("revealed", "PASS")
        return task_id

    def settled(task_id):
        control(f"skip --blocks {TO_SETTLEMENT}")
        return soon(lambda: duty(task_id)["paid"])

    def stop():
        node.send_signal(signal.SIGTERM)
        assert node.wait(PATIENCE_SECONDS) == 0

    # Fund, register, wait and declare.
    address = verifier("keys new operator.json")["address"]
    verifier("keys new service-key.json")
    places = {"profile": tiny_profile.folder, "model_dir": tiny_profile.model_dir}
    names = net | places | {"operator": address, "endpoints": json.dumps(net["chain"])}
    (tmp_path / "verifier.toml").write_text(SETTINGS.format(**names))
    prove = f"--operator {address} --chain-id {net['chain_id']} --out"
    verifier(f"keys prove service-key.json {prove} proof.json")
    funds = control(f"fund {address} --amount {1000 * USDC}")["balance"]
    operator(f"register --proof proof.json --amount {500 * USDC}")
    operator(f"send service --amount {USDC}")
    emptied = operator(f"send {address} --all --dry-run", key="service-key.json")
    assert "could no longer pay for a rescue" in emptied["warnings"][0]
    with pytest.raises(BadInput, match="not in effect"):
        operator(f"declare {net['model_id']}")
    declaring = start(f"operator declare {net['model_id']} --wait --yes --key operator.json", "declare.log")
    soon(lambda: "Waiting for height 3,000" in (tmp_path / "declare.log").read_text())
    control("skip --epochs 1")
    assert declaring.wait(PATIENCE_SECONDS) == 0
    control("skip --epochs 1")
    assert operator("status")["advice"] == []

    # Serve, see the earnings, and claim them.
    node = start("run", "node.log")
    earned = settled(served(selected()["task_id"]))
    assert (operator("status")["earnings"], verifier("board")["paid"]) == (earned, earned)
    assert operator("claim")["amount"] == earned

    # Be jailed, for a duty while the host is asleep. The next one clears it.
    node.send_signal(signal.SIGSTOP)
    control(f"order --assign {address}")
    control(f"skip --blocks {PARAMS['commit_window_blocks'] + 2 * TO_SETTLEMENT}")
    node.send_signal(signal.SIGCONT)
    assert operator("status")["jail"] == {"count": 1, "ban_at": 3, "clean_duties_to_clear": 1}
    earned += settled(served(selected()["task_id"]))
    status = operator("status")
    assert status["jail"]["count"] == 0

    # Rotate the key between a commit and its reveal, with no restart.
    successor = verifier("keys new next-service-key.json")["address"]
    verifier(f"keys prove next-service-key.json {prove} rotation.json --nonce {status['service']['nonce']}")
    operator(f"send {successor} --amount {USDC}")
    height = operator("rotate-key --proof rotation.json")["effective_height"]
    control(f"skip --to {height - 900}")
    task_id = selected(f"--hold-until {height + 1}")["task_id"]
    soon(lambda: duty(task_id).get("step") == "committed")
    assert operator("status")["service"]["nonce"] == 1
    control(f"skip --to {height}")
    served(task_id)
    assert operator("status")["service"]["address"] == successor
    earned += settled(task_id)
    operator(f"send {address} --all", key="service-key.json")

    # Challenge a forged Task that the chain passed. Round 2 passes it too, as the command warned.
    forged = served(selected("--worker forged-tokens")["task_id"])
    assert soon(lambda: duty(forged)["decision"]) != "approved"
    challenged = operator(f"challenge {forged[:12]}")
    assert challenged["deadline_height"] == duty(forged)["challenge_deadline"]
    earned += settled(forged)

    # Leave.
    stop()
    operator("claim")
    mature = operator("unbond --all")["mature_height"]
    operator(f"send {address} --all", key="next-service-key.json")
    service_fees = operator("status")["fees_paid"]["service"]
    with pytest.raises(BadInput, match="nothing has matured"):
        operator("withdraw")
    control(f"skip --to {mature + 50}")
    assert operator("withdraw")["amount"] == 500 * USDC

    status = operator("status")
    assert (status["bond"]["status"], status["jail"]["count"], status["earnings"]) == ("EXITED", 0, 0)
    left_behind = funds + earned - challenged["amount"] - status["balance"]
    fees = status["fees_paid"]["operator"] + service_fees
    assert 0 <= left_behind - fees < 500  # the two emptied accounts each keep a tenth of a fee
