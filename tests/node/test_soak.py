"""The soak passes a sound node, and fails one that is broken in a way that the chain would not punish."""

import asyncio
import json
from dataclasses import replace

from support.tasks import run_verifier
from verifier.devnet.soak.run import LONG_WINDOWS, Plan, run_soak

REPORTS_EVERY_TASK = """
from verifier.node import policy
policy.decide = lambda now, peers: policy.Action.WAIT if now.report else policy.Action.REPORT
"""
INVERTS_ITS_VERDICT = """
from verifier.node.duty import reveal
true_result = reveal.build_result
def inverted(facts, profile, operator, ours, root, worker):
    passes = true_result(facts, profile, operator, ours, root, worker).verdict == "PASS"
    other = ours
    if passes:
        other = reveal.unpack_values(reveal.pack_values(ours), "a copy")
        other.logprob_fp[:] -= 9_000_000
    return true_result(facts, profile, operator, ours, root, other)
reveal.build_result = inverted
"""


def test_a_short_soak_with_faults_is_clean():
    done = run_verifier("devnet", "soak", "--tasks", 8, "--seed", 4, "--faults", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["troubles"]) == (0, [])
    assert report["tasks"] == 8 and report["duties"] >= report["audited"] > 0
    assert report["kills"] and report["faults"]


def test_the_soak_fails_when_the_nodes_report_every_task(tmp_path):
    params = replace(LONG_WINDOWS, commit_window_blocks=12)
    report = asyncio.run(run_soak(tmp_path, Plan(2, params=params, nodes=2, patch=REPORTS_EVERY_TASK), print))
    assert not report.is_clean
    assert (report.wrong, report.duties, report.missed) == (4, 4, 0)


def test_the_soak_fails_when_a_node_inverts_its_verdict(tmp_path):
    report = asyncio.run(run_soak(tmp_path, Plan(2, nodes=1, patch=INVERTS_ITS_VERDICT), print))
    assert not report.is_clean and not report.missed
    for mistake in ("it revealed PASS, not REJECT", "it revealed REJECT, not PASS"):
        assert any(trouble.endswith(mistake) for trouble in report.troubles)
