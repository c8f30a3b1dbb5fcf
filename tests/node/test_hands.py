"""When a hand goes up, and when it stays down."""

import asyncio
from dataclasses import replace

from support.node import LONG, in_a_loop, rig
from support.waiting import until
from verifier.devnet.chain.state import Conduct
from verifier.devnet.peers import Script
from verifier.engine.interface import MemoryPlan
from verifier.network.builders.candidacy import Announcement, Candidacy
from verifier.node.admission import Admission

WINDOWS = LONG | {"open_verify_builder_proposal_window_blocks": 40, "verify_open_deadline_blocks": 2000}
NO_DRAW = WINDOWS | {"open_verify_builder_proposal_window_blocks": 1000}  # hands stay up
PROVEN = "[duties]\nmax_at_risk_at_first = 2"


def answers(r):
    samples = r.node.services.metrics.hands.collect()[0].samples
    return {s.labels["answer"]: s.value for s in samples if s.name.endswith("total") and s.value}


def stop_listening(r):
    r.node.admission.consider = lambda _: asyncio.sleep(0)


async def answer(r):
    """The node's answer to one more Task, with the chain as it is now."""
    await r.node.fitness.read_standing()
    stop_listening(r)
    task, before = r.task(), answers(r)
    r.net.submit(task)
    await Admission.consider(r.node.admission, announcement_of(task.facts))
    (label,) = (name for name, count in answers(r).items() if count > before.get(name, 0))
    return label


def announcement_of(facts, **changes):
    names = "task_id", "verify_round", "model_id", "profile_version", "task_hash", "infer_receipt_hash"
    stated = {name: getattr(facts, name) for name in (*names, "output_hash")}
    return Announcement(**{"builder": "", "worker": facts.worker_address} | stated | changes)


@in_a_loop
async def test_from_announcement_to_pay_and_only_then_a_cap_of_two(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **WINDOWS) as r:
        tasks = [r.net.submit(r.task()) for _ in range(2)]
        hands = [r.address in (await r.net.selected(task_id)).hands for task_id in tasks]
        assert (sum(hands), answers(r)["cap"] > 0) == (1, True)
        task_id = tasks[hands.index(True)]
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED
        await r.node.fitness.read_standing()
        assert (r.node.fitness.exposure.cap, r.node.fitness.exposure.total) == (2, 0)
        await r.settled(task_id)
        status = r.status(task_id)
        assert [step["step"] for step in status["steps"]] == [
            *("raised", "selected", "scored", "committed", "compared", "revealed", "closed", "settled")
        ]
        assert status["paid"] == r.net.ledger.duty(task_id, r.address).pay > 0


@in_a_loop
async def test_a_hand_that_drew_nobody_frees_its_place_long_before_the_deadline(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, more=PROVEN, **WINDOWS) as r:
        r.peers[0].script = Script(raises_hand=False)
        tasks = [r.net.submit(r.task()) for _ in range(4)]
        await until(lambda: "cap" in answers(r))
        assert sum([r.address in (await r.net.selected(task_id)).hands for task_id in tasks]) == 2
        await until(lambda: not r.node.fitness.exposure.total)
        assert (await answer(r), r.net.height < 2000) == ("raised", True)


@in_a_loop
async def test_no_hand_goes_up_when_the_duty_could_be_missed(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **NO_DRAW) as r:
        info, service = r.engine.info, r.folder.operator.service_key.address
        r.engine.ready = False
        assert await answer(r) == "model"
        r.engine.ready, r.engine.tokens_per_second = True, 0.01
        assert await answer(r) == "time"
        r.engine.tokens_per_second = 1e6
        r.engine.info = replace(info, memory=MemoryPlan("cuda", *[0] * 7, longest_task=15))
        assert await answer(r) == "memory"
        r.engine.info = info
        r.net.fund(service, 1000 - r.node.fitness.standing.balance)
        assert await answer(r) == "fees"
        r.net.fund(service)
        r.node.fitness.draining = True
        assert await answer(r) == "draining"
        r.node.fitness.draining = False
        assert await answer(r) == "raised"


@in_a_loop
async def test_no_hand_goes_up_that_would_leave_the_draw_without_a_verifier(
    tiny_verifier, tmp_path, monkeypatch
):
    more = "[duties]\nmax_at_risk = 9\nmax_at_risk_at_first = 9"
    params = {"objective_forgery_slash_bps": 4000, "epoch_length_blocks": 1000}
    async with rig(tiny_verifier, tmp_path, more=more, **NO_DRAW, **params) as r:
        support, profile = r.net.chain.hub.nodes[r.address].support, tiny_verifier.model.profile
        fresh = support[profile.model_id]
        support[profile.model_id] = replace(fresh, fresh_until_epoch=1)
        assert await answer(r) == "support"
        support[profile.model_id] = fresh
        with monkeypatch.context() as patch:
            patch.setattr(type(profile), "uses_anchors", True)
            assert await answer(r) == "closed"
        # Each would reserve 40% of the bond, although the chain has reserved nothing yet.
        assert [await answer(r) for _ in range(3)] == ["raised", "raised", "bond"]


@in_a_loop
async def test_a_builders_wrong_word_raises_no_hand_and_hides_no_true_one(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **NO_DRAW) as r:
        consider, task = r.node.admission.consider, r.task()
        stop_listening(r)
        r.net.submit(task)
        wrong = announcement_of(task.facts, output_hash=bytes(32))
        await asyncio.gather(
            consider(wrong), *(consider(announcement_of(task.facts, builder=b)) for b in "ab")
        )
        assert answers(r) == {"mismatch": 1, "raised": 1}


@in_a_loop
async def test_a_flood_of_announcements_makes_few_queries_at_a_time(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path) as r:
        facts, running, counts = r.task().facts, set(), []

        async def window(task_id, _):
            running.add(task_id)
            counts.append(len(running))
            await asyncio.sleep(0.002)
            running.remove(task_id)

        r.node.services.chain.window = window
        flood = (announcement_of(facts, task_id=number.to_bytes(32)) for number in range(50))
        await asyncio.gather(*map(r.node.admission.consider, flood))
        assert len(counts) >= 50 and max(counts) <= 4


@in_a_loop
async def test_a_full_disk_or_a_stalled_chain_makes_the_node_unready(tiny_verifier, tmp_path):
    more = f"[duties]\nmin_free_disk_bytes = {2**62}"
    async with rig(tiny_verifier, tmp_path, more=more, start=False) as r:
        await r.start()
        obstacles = r.node.fitness.obstacles
        await until(lambda: set(obstacles()) == {"disk"})
        r.net.faults.stalled = True
        await until(lambda: r.node.services.clock.height == r.net.height)
        r.node.services.clock.seen_at -= 60
        assert "no new block" in obstacles()["chain"]


@in_a_loop
async def test_a_jailed_node_with_no_fees_still_renews_its_support(tiny_verifier, tmp_path, monkeypatch):
    monkeypatch.setattr("verifier.node.daemon._UPKEEP_SECONDS", 0.2)
    async with rig(tiny_verifier, tmp_path, epoch_length_blocks=10_000, support_window_epochs=4) as r:
        node, model_id = r.net.chain.hub.nodes[r.address], tiny_verifier.model.profile.model_id
        r.net.fund(r.folder.operator.service_key.address, -r.node.fitness.standing.balance)
        node.jail_count = 2
        node.support[model_id] = replace(node.support[model_id], fresh_until_epoch=2, activated=True)
        await until(lambda: node.support[model_id].fresh_until_epoch == 4)


@in_a_loop
async def test_after_a_restart_with_a_cold_model_no_stream_opens_and_no_stored_hand_leaves(
    tiny_verifier, tmp_path, monkeypatch
):
    sent = []
    monkeypatch.setattr(Candidacy, "raise_hand", lambda _, hand, until: sent.append(hand))
    async with rig(tiny_verifier, tmp_path, **NO_DRAW) as r:
        r.net.submit(r.task())
        await until(lambda: sent)
        await r.stop()
        r.engine.ready = False
        await r.start()
        await until(lambda: r.node.fitness.obstacles().keys() == {"model", "streams"})
        await r.net.blocks(5)
        assert (len(sent), len(r.node.fitness.at_risk), r.node.services.candidacy.connected) == (1, 1, False)
