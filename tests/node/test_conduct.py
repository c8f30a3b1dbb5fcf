"""What the node does when data is bad, beside each kind of peer, as the devnet's chain saw it.

All cases share one run, which skips from one deciding height to the next.
"""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from support.node import rig
from support.waiting import PATIENCE_SECONDS
from verifier.audit.run import Sources, audit
from verifier.devnet.chain.state import Conduct
from verifier.devnet.peers import Script
from verifier.devnet.soak.tasks import Sort
from verifier.network.builders.builder import Builder
from verifier.network.errors import Advice, BuilderError
from verifier.node.clock import Clock
from verifier.protocol.judgment import Verdict
from verifier.task.receipt import read_receipt

COMMIT_WINDOW, REVEAL_WINDOW = 600, 1200
HALFWAY, DECISION, LAST_CALL = 300, 400, 520  # blocks after selection
COMMITS, REPORTS, SILENT = Script("vote"), Script("report"), Script("silent")
NARROW, REJECTS = Script("report", names=(0,)), Script("vote", Verdict.REJECT)
LATE = Script("vote", delay=DECISION + 50)
RELENTS = Script("report", commits_after=DECISION + 50)
INVALID = Sort.OUTSIDE_VOCABULARY, Sort.NOT_THE_DECODE
ALL = b"\x07"
REVEALED, EXCUSED, UNEXCUSED, STRANDED, MISSED = Conduct


@dataclass
class Case:
    peers: tuple[Script, Script]
    conduct: Conduct
    report: bytes | None = None  # the Builders that we name
    sort: Sort = Sort.HONEST
    withheld: list[str] = field(default_factory=list)
    arrives: bool = False  # what was withheld is served once we have reported
    second_builder_fails: bool = False
    compared: bool = True
    waits_for_last_call: bool = False

    @property
    def is_refused(self):
        return self.report == ALL and not self.second_builder_fails

    @property
    def commits(self):
        return self.conduct in (REVEALED, STRANDED, MISSED)


def flawed(*args, **more):
    return Case(*args, sort=Sort.NOT_THE_DECODE, **more)


def unscorable(*args, **more):
    return Case(*args, ALL, sort=Sort.OUTSIDE_VOCABULARY, compared=False, **more)


def without(part, *args, **more):
    return Case(*args, withheld=[part], **more)


CASES = {
    # The conduct table, where we commit.
    "sound, both commit": Case((COMMITS, COMMITS), REVEALED),
    "sound, one commits, one reports": Case((COMMITS, REPORTS), REVEALED),
    "sound, one commits, one is silent": Case((COMMITS, SILENT), REVEALED),
    "sound, both report, and no Builder failed us": Case((REPORTS, REPORTS), STRANDED),
    "sound, one reports, one is silent": Case((REPORTS, SILENT), STRANDED),
    "sound, both are silent": Case((SILENT, SILENT), STRANDED),
    # The conduct table, where we report.
    "no output, both commit": without("output", (COMMITS, COMMITS), UNEXCUSED, ALL),
    "no output, one commits, one reports": without("output", (COMMITS, REPORTS), EXCUSED, ALL),
    "no output, one commits, one is silent": without("output", (COMMITS, SILENT), UNEXCUSED, ALL),
    "no tokens, both report": without("tokens", (REPORTS, REPORTS), EXCUSED, ALL),
    "no tokens, one reports, one is silent": without("tokens", (REPORTS, SILENT), EXCUSED, ALL),
    "no tokens, both are silent": without("tokens", (SILENT, SILENT), UNEXCUSED, ALL),
    # When data is bad, row by row.
    "sound, both report, and one Builder failed us": Case(
        (REPORTS, REPORTS), EXCUSED, b"\x02", second_builder_fails=True
    ),
    "sound, both report, and then one commits": Case(
        (REPORTS, RELENTS), REVEALED, b"\x02", second_builder_fails=True
    ),
    "no output, and one Builder is only overloaded": without(
        "output", (COMMITS, REPORTS), EXCUSED, ALL, second_builder_fails=True
    ),
    "late output, no report beside ours": without("output", (COMMITS, SILENT), REVEALED, ALL, arrives=True),
    "late output, a report confirms ours": without("output", (COMMITS, REPORTS), EXCUSED, ALL, arrives=True),
    "late output, a narrow report may confirm ours": without(
        "output", (NARROW, SILENT), UNEXCUSED, ALL, arrives=True
    ),
    "late output, a narrow report and a commit": without(
        "output", (NARROW, COMMITS), REVEALED, ALL, arrives=True, waits_for_last_call=True
    ),
    "not the decode, one commits, one reports": flawed((COMMITS, REPORTS), EXCUSED, ALL),
    "not the decode, both commit": flawed((COMMITS, COMMITS), REVEALED),
    "not the decode, both commit after our report": flawed((LATE, LATE), REVEALED, ALL),
    "not the decode, one commits, one is silent": flawed(
        (COMMITS, SILENT), REVEALED, ALL, waits_for_last_call=True
    ),
    "malformed values, both report": Case((REPORTS, REPORTS), EXCUSED, ALL, Sort.MALFORMED_VALUES),
    "malformed values, both commit": Case(
        (COMMITS, COMMITS), REVEALED, sort=Sort.MALFORMED_VALUES, compared=False
    ),
    "no values, one reports": without("values", (REPORTS, SILENT), EXCUSED, ALL),
    "no values until we have committed": without("values", (COMMITS, COMMITS), REVEALED, arrives=True),
    "no values ever, both commit": without("values", (COMMITS, COMMITS), REVEALED, compared=False),
    "no values ever, and a peer reveals a REJECT": without("values", (COMMITS, REJECTS), MISSED),
    "bad ids, one reports": unscorable((REPORTS, SILENT), EXCUSED),
    "bad ids, both commit after our report": unscorable((LATE, LATE), REVEALED),
    "bad ids, and a peer reveals a REJECT": unscorable(
        (LATE, Script("vote", Verdict.REJECT, DECISION + 50)), REVEALED
    ),
    "no input": without("input", (COMMITS, COMMITS), REVEALED),
    "hostile values": Case((COMMITS, COMMITS), REVEALED, sort=Sort.HOSTILE_VALUES),
}


async def play(verifier, folder, patch):
    windows = {"commit_window_blocks": COMMIT_WINDOW, "reveal_window_blocks": REVEAL_WINDOW}
    keeping = {"objective_forgery_slash_bps": 30, "max_evidence_retention_blocks": 5000}
    async with rig(verifier, folder, **windows, **keeping) as r:
        net = r.net

        def failing(fetch):
            async def attempt(builder, facts, *rest):
                if cases[facts.task_id].second_builder_fails and builder.operator == net.builders[1].address:
                    raise BuilderError(builder.operator, "unavailable", "it is overloaded", Advice.RETRY)
                return await fetch(builder, facts, *rest)

            return attempt

        async def all_have(name, chosen, blocks_until=0):
            """Blocks are made only for messages, or up to a height, so that no window runs out meanwhile."""
            for task_id, case in cases.items():
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while chosen(case) and not getattr(r.record(task_id), name, None):
                        await asyncio.sleep(0.3)
                        if net.chain._mempool or net.height < blocks_until:
                            net.step()

        for name in "fetch_output", "fetch_bundle":  # or, on a busy machine, it could serve us the values
            patch.setattr(Builder, name, failing(getattr(Builder, name)))
        patch.setattr(Clock, "block_seconds", property(lambda _: 0.1, lambda *_: None), raising=False)
        net.chain.hub.node(r.address).immune = True  # several cases are jailings, and a ban revokes the key
        net.faults.stalled = True
        cases = {r.assign(case.sort, case.peers, case.withheld): case for case in CASES.values()}
        net.step(3)  # the selection, and the peers' first messages
        start = net.height - 2
        await all_have("facts", lambda case: True)
        await all_have("commit_height", lambda case: case.commits and not case.report)
        await all_have("report", lambda case: case.report and (case.report != ALL or case.sort in INVALID))
        early = {task_id: r.record(task_id) for task_id in cases}

        r.skip_to(start + HALFWAY)
        # A Builder that timed out on a busy machine is asked again only after some blocks.
        await all_have("report", lambda case: case.is_refused, start + DECISION - 10)
        halfway = {task_id: r.record(task_id) for task_id in cases}

        r.skip_to(start + DECISION)
        await all_have("report", lambda case: case.report)
        await all_have("report_height", lambda case: case.report)
        for task_id, case in cases.items():
            if case.arrives:
                net.withhold(task_id)
        r.skip_to(start + DECISION + 52)
        await all_have("salt", lambda case: case.commits and not case.waits_for_last_call)
        before_last_call = {task_id: r.record(task_id) for task_id in cases}

        r.skip_to(start + LAST_CALL)
        await all_have("commit_height", lambda case: case.commits)
        r.skip_to(start + COMMIT_WINDOW + 1)
        await all_have("reveal_height", lambda case: case.conduct == REVEALED and case.compared)
        before_last_resort = {task_id: r.record(task_id) for task_id in cases}
        r.skip_to(start + REVEAL_WINDOW - 40)
        await all_have("reveal_height", lambda case: case.conduct == REVEALED and not case.report)
        r.skip_to(start + DECISION + REVEAL_WINDOW)
        await all_have("reveal_height", lambda case: case.conduct == REVEALED)
        r.skip_to(start + COMMIT_WINDOW + REVEAL_WINDOW + 2)
        net.faults.stalled = False
        return {
            name: SimpleNamespace(
                seen=await r.finished(task_id),
                record=await r.settled(task_id),
                early=early[task_id],
                halfway=halfway[task_id],
                before_last_call=before_last_call[task_id],
                before_last_resort=before_last_resort[task_id],
                state=r.settings.state_dir,
            )
            for name, task_id in zip(CASES, cases, strict=True)
        }


@pytest.fixture(scope="module")
def played(tiny_verifier, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        return asyncio.run(play(tiny_verifier, tmp_path_factory.mktemp("conduct"), patch))


@pytest.mark.parametrize("name", CASES)
def test_conduct(played, name):
    case, run = CASES[name], played[name]
    seen, record = run.seen, run.record
    assert (seen.conduct, seen.report, bool(seen.commit_height)) == (case.conduct, case.report, case.commits)
    outcome = {REVEALED: "revealed", EXCUSED: "excused"}.get(case.conduct, "missed")
    fault = {UNEXCUSED: "miss", STRANDED: "no_reveal", MISSED: "no_reveal"}.get(case.conduct)
    assert (record.outcome, record.fault, record.paid) == (outcome, fault, seen.pay)
    assert not seen.contradictions
    if case.report == ALL and case.sort not in INVALID:
        assert not run.early.report, "the Builders get half of the window"
        assert bool(run.halfway.report) == case.is_refused, "one that may yet serve it gets most of it"
    if case.waits_for_last_call:
        assert not run.before_last_call.salt, "a peer may still report"
    if case.conduct != REVEALED:
        assert not seen.reveal_routes
        return
    receipt = read_receipt(folder := record.receipt_folder(run.state))
    assert audit(str(folder), Sources()).ok
    assert (receipt.uncompared is None, seen.summary.finite_count > 0) == (case.compared, case.compared)
    if not case.compared:
        assert seen.vote == Verdict.REJECT
        assert not run.before_last_resort.signed_reveal, "the values may still come"
