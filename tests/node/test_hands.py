"""Raising a hand, over a real nats-server."""

import shutil

import pytest

from support.node import in_a_loop, rig
from verifier.devnet.chain.state import Conduct
from verifier.devnet.peers import Script
from verifier.network.bus import Bus

pytestmark = pytest.mark.skipif(not shutil.which("nats-server"), reason="nats-server is not on PATH")
WINDOWS = {
    "bus": True,
    "commit_window_blocks": 2000,
    "reveal_window_blocks": 2000,
    "open_verify_builder_proposal_window_blocks": 40,
}


def answers(r):
    samples = r.node.services.metrics.hands.collect()[0].samples
    return {sample.labels["answer"]: sample.value for sample in samples if sample.name.endswith("total")}


@in_a_loop
async def test_from_announcement_to_closed_round(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WINDOWS) as r:
        task_id = r.net.submit(r.task())
        seen = await r.finished(task_id)
        assert (seen.conduct, "bus" in seen.reveal_routes) == (Conduct.REVEALED, True)
        steps = [step["step"] for step in r.status(task_id)["steps"]]
        assert steps == ["raised", "selected", "scored", "committed", "compared", "revealed", "closed"]


@in_a_loop
async def test_hands_duties_and_jailings_stay_within_the_cap(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WINDOWS) as r:
        for peer in r.peers:
            peer.script = Script(raises_hand=False)
        for jail_count in (0, 1):
            r.net.chain.hub.nodes[r.address].jail_count = jail_count
            await r.until(lambda count=jail_count: r.node.admission.standing.jail_count == count)
            tasks = [r.net.submit(r.task()) for _ in range(5)]
            hands = [r.address in (await r.net.closed(task_id)).hands for task_id in tasks]
            assert sum(hands) == 2 - jail_count
            await r.until(lambda: not r.node.duties)
            assert r.status(tasks[hands.index(True)])["outcome"] == "passed_over"


@in_a_loop
async def test_no_hand_goes_up_when_the_duty_could_be_missed(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WINDOWS) as r:
        admission = r.node.admission

        async def declined(label):
            r.net.submit(r.task())
            await r.until(lambda: label in answers(r) or "raised" in answers(r))

        r.engine.ready = False
        await declined("model")
        r.engine.ready, r.engine.tokens_per_second = True, 0.01
        await declined("time")
        r.engine.tokens_per_second = 1e6
        r.net.fund(r.folder.operator.service_key.address, 1000 - admission.standing.balance)
        await r.until(lambda: "fees" in admission.obstacles())
        await declined("fees")
        admission.draining = True
        await declined("draining")
        assert "raised" not in answers(r)


@in_a_loop
async def test_a_full_disk_or_a_stalled_chain_makes_the_node_unready(tiny_verifier, tmp_path):
    async with rig(
        tiny_verifier, tmp_path, more=f"[duties]\nmin_free_disk_bytes = {2**62}", start=False
    ) as r:
        await r.start()
        await r.until(lambda: set(r.node.admission.obstacles()) == {"disk"})
        r.net.faults.stalled = True
        await r.until(lambda: "chain" in r.node.admission.obstacles())
        assert "no new block" in r.node.admission.obstacles()["chain"]


@in_a_loop
async def test_an_idle_node_confirms_its_support_before_it_lapses(tiny_verifier, tmp_path):
    epochs = {"epoch_length_blocks": 1000, "support_window_epochs": 4, "challenge_open_window_blocks": 1}
    async with rig(
        tiny_verifier, tmp_path, commit_window_blocks=2000, reveal_window_blocks=2000, **epochs
    ) as r:
        await r.finished(r.assign())
        await r.net.blocks(5)
        r.net.step(2000)
        model_id = tiny_verifier.model.profile.model_id
        await r.until(
            lambda: (
                r.node.admission.standing.epoch == 2 and r.node.admission.standing.epochs_left(model_id) == 4
            )
        )
        assert await r.node.services.chain.has_confirmed_support(r.address, 2)


@in_a_loop
async def test_a_stored_hand_is_not_sent_after_a_restart_with_a_cold_model(
    tiny_verifier, tmp_path, monkeypatch
):
    sent = []

    async def lose(_, handraise):
        sent.append(handraise)

    monkeypatch.setattr(Bus, "raise_hand", lose)
    windows = WINDOWS | {
        "open_verify_builder_proposal_window_blocks": 1000,
        "verify_open_deadline_blocks": 2000,
    }
    async with rig(tiny_verifier, tmp_path, **windows) as r:
        task_id = r.net.submit(r.task())
        await r.until(lambda: sent)
        await r.stop()
        r.engine.ready = False
        await r.start()
        await r.until(lambda: r.step(task_id) and r.node.admission.standing)
        assert len(sent) == 1
