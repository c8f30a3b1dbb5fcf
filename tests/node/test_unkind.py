"""A node among Builders, peers and a chain that are less kind than the devnet's own."""

import asyncio

from support.node import in_a_loop, rig
from verifier.devnet.chain import duties
from verifier.devnet.chain.state import Conduct
from verifier.errors import EngineFault, Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.builders.candidacy import Announcement
from verifier.network.errors import NotYet

LONG = {"commit_window_blocks": 2000, "reveal_window_blocks": 2000}  # where no test waits for a deadline
SHORT = {"block_seconds": 0.06, "commit_window_blocks": 75}


def refusing(error):
    async def refuse(*_):
        raise error

    return refuse


@in_a_loop
async def test_a_builder_that_hangs_or_breaks_keeps_us_from_no_other(tiny_verifier, tmp_path, monkeypatch):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        fetch_output, asked = Builder.fetch_output, []
        hanging, breaking, lagging = (builder.address for builder in r.net.builders)

        async def fetch(builder, facts):
            asked.append(builder.operator)
            if builder.operator == hanging:
                await asyncio.Event().wait()
            if builder.operator == breaking:
                raise OverflowError("an answer that no check foresaw")
            if asked.count(lagging) < 3:
                raise Unavailable("it has not seen the selection yet")
            return await fetch_output(builder, facts)

        monkeypatch.setattr(Builder, "fetch_output", fetch)
        assert (await r.finished(r.assign())).conduct == Conduct.REVEALED
        assert asked.count(hanging) == 1


@in_a_loop
async def test_a_failed_precondition_reads_as_a_row_that_is_not_there(tiny_verifier, tmp_path):
    def strict(query):
        async def ask(*args):
            return await query(*args) or await refusing(NotYet("no such row yet"))()

        return ask

    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        chain = r.node.services.chain
        for name in ("commit", "result_receipt", "verification_round", "reports"):
            setattr(chain, name, strict(getattr(chain, name)))
        assert (await r.finished(r.assign())).conduct == Conduct.REVEALED


@in_a_loop
async def test_a_fault_in_what_only_the_assessment_needs_costs_no_vote(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        submit = r.engine.submit

        def plain_only(request):
            if request.sampling or request.probe_ids is not None:
                raise EngineFault("out of memory")
            return submit(request)

        r.engine.submit = plain_only
        task_id = r.assign()
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED
        assert r.status(task_id)["verdict"] == "PASS"


@in_a_loop
async def test_a_duty_that_always_fails_ends_with_its_round(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=10) as r:
        r.node.services.models.verifier = refusing(Unavailable("its manifest cannot be downloaded"))
        task_id = r.assign()
        await r.finished(task_id)
        assert (r.status(task_id)["outcome"], r.node.admission.at_risk) == ("missed", [])


@in_a_loop
async def test_a_report_that_never_lands_gives_way_to_a_commit(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        r.node.services.sender.report = refusing(Unavailable("insufficient funds"))
        task_id = r.assign(peers=("vote", "report"), withheld=["output"])
        await r.until(lambda: r.step(task_id) == "selected")
        r.net.faults.stalled = True
        deadline = r.node.duties[task_id.hex(), 1].deadline
        r.net.step(deadline - 19 - r.net.height)
        await r.until(lambda: r.step(task_id) == "reported")
        r.net.withhold(task_id)
        r.net.step(14)
        await r.until(lambda: r.step(task_id) == "scored")


@in_a_loop
async def test_a_peer_that_names_only_one_builder_does_not_excuse_us(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **SHORT) as r:
        task_id = r.assign(peers=("silent", "silent"), withheld=["output"])
        await r.until(lambda: r.step(task_id) == "selected")
        sender = r.peers[0].operator.service_key.address
        r.net.chain.send(lambda: duties.accept_report(r.net.chain, task_id, 1, b"\x01", sender))
        assert (await r.finished(task_id)).conduct == Conduct.UNEXCUSED
        assert (r.status(task_id)["outcome"], len(r.node.admission.misses)) == ("missed", 1)


@in_a_loop
async def test_a_flood_of_announcements_makes_few_queries_at_a_time(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path) as r:
        profile, running, counts = tiny_verifier.model.profile, set(), []

        async def window(task_id, _):
            running.add(task_id)
            counts.append(len(running))
            await asyncio.sleep(0.005)
            running.remove(task_id)

        r.node.services.chain.window = window
        about = {"model_id": profile.model_id, "profile_version": profile.profile_version, "verify_round": 1}
        await asyncio.gather(
            *(
                r.node.admission.consider(Announcement(task_id=n.to_bytes(32), builder="", **about))
                for n in range(50)
            )
        )
        assert len(counts) >= 50 and max(counts) <= 4
