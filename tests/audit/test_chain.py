import asyncio
import json
from dataclasses import replace
from threading import Thread

import pytest

from support.audits import PROMPT, having, make_receipt, noisy
from verifier.audit.evidence import Sources
from verifier.audit.run import audit
from verifier.devnet.chain.duties import accept_message
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.state import Proof
from verifier.devnet.net import Devnet
from verifier.devnet.peers import Operator, Script
from verifier.node.journal.record import DutyRecord, Step
from verifier.node.journal.store import Journal
from verifier.protocol.judgment import RoundOutcome, Verdict
from verifier.protocol.signatures import SigningKey
from verifier.protocol.value_evidence import Contradiction, ContradictionKind
from verifier.task.assessment.record import Assessment, Finding
from verifier.task.folder import write_task

PASS, REJECT, UNSURE = (Script(vote=verdict) for verdict in Verdict)
SILENT, NO_REVEAL, REPORT = Script("silent"), Script("commit"), Script("report")


@pytest.fixture(scope="module")
def net(bench, tmp_path_factory):
    """Its loop only serves requests, so between audits a test may step the chain from its own thread."""
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever)
    thread.start()
    net = Devnet(tmp_path_factory.mktemp("net"), Params(block_seconds=None))
    net.add_profile(bench.model)
    asyncio.run_coroutine_threadsafe(net.__aenter__(), loop).result()
    yield net
    asyncio.run_coroutine_threadsafe(net.__aexit__(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(autouse=True)
def unwatched(net):
    """Tasks are put on the chain directly, so the Devnet's own waiters have nothing to follow."""
    net.chain.watchers.clear()


def start(net, case, *scripts, ours=()):
    peers = [net.add_peer(script).address for script in scripts]
    net.chain.record(case.task.facts, [*ours, *peers])()
    return net.chain.round(case.receipt.task_id, 1)


def audit_id(net, round_):
    return audit(round_.facts.task_id.hex(), Sources(chain=tuple(net.chain_urls)), strict=True)


def serve_duty(net, bench, *, reveal=True, **options):
    case, operator = bench.case(**options), net.add_verifier()
    round_ = start(net, case, PASS, REJECT, ours=[operator.address])
    expiries = round_.commit_deadline, round_.verify_deadline
    case.receipt = make_receipt(bench.model, round_.facts, case.ours, case.worker, operator, expiries)
    for message in (case.receipt.signatures.commit, case.receipt.signatures.reveal)[: 1 + reveal]:
        accept_message(net.chain, message)()
        net.step()
    case.save(case.folder)
    return case, operator, expiries


@pytest.mark.parametrize(
    ("scripts", "verdict", "cluster"),
    [
        ((PASS, REJECT, PASS), "PASS", [True, False, True]),
        ((REJECT, REJECT, SILENT), "FAIL", [True, True, False]),
        ((PASS, REJECT, UNSURE), "NO_CONSENSUS", [False] * 3),
        ((PASS, NO_REVEAL, SILENT), "VERIFY_FAILED", [False] * 3),
        ((REPORT, REPORT, REPORT), "VERIFY_UNAVAILABLE", [False] * 3),
    ],
)
def test_a_rounds_outcome_is_recomputed_from_public_facts(net, bench, scripts, verdict, cluster):
    round_ = start(net, bench.case(), *scripts)
    net.step(40)
    dossier = audit_id(net, round_)
    assert (dossier.ok, dossier.verdict) == (True, verdict)
    assert "round1_quorum_gate" in having(dossier, "PASS")
    assert [seat.reported for seat in dossier.rounds[0].verifiers] == [script == REPORT for script in scripts]
    assert [seat.in_cluster for seat in dossier.rounds[0].verifiers] == cluster


@pytest.mark.parametrize(
    ("verdict", "row"), [("PASS", "round1_consensus_gate"), ("VERIFY_FAILED", "round1_quorum_gate")]
)
def test_an_outcome_that_the_votes_do_not_give_fails_its_gate(net, bench, verdict, row):
    round_ = start(net, bench.case(), REJECT, REJECT, PASS)
    net.step(3)
    round_.outcome = RoundOutcome(verdict, "NONE")
    assert row in having(audit_id(net, round_), "FAIL")


def test_a_reveal_that_does_not_open_its_commitment_fails(net, bench):
    round_ = start(net, bench.case(), PASS, PASS, PASS)
    net.step(3)
    accepted = round_.reveals[round_.selected[1]]
    round_.reveals[round_.selected[1]] = replace(accepted, message=accepted.message.replace(salt=b"s" * 32))
    assert set(having(audit_id(net, round_), "FAIL")) == {"round1_verifier1_commitment"}


def test_an_open_round_proves_no_outcome(net, bench):
    round_ = start(net, bench.case(), PASS, PASS, NO_REVEAL)
    net.step(3)
    dossier = audit_id(net, round_)
    assert {"round1_quorum_gate", "round1_consensus_gate"} <= set(having(dossier, "SKIPPED"))
    assert (dossier.ok, dossier.verdict, dossier.proves) == (True, None, ())


def test_a_challenge_is_audited_too_and_drawn(net, bench, command, tmp_path):
    round_ = start(net, bench.case(), PASS, PASS, PASS)
    net.step(3)
    net.chain.challenge(round_.facts.task_id, [net.add_peer(REJECT).address for _ in range(3)])()
    net.step(60)
    for name in ("d.md", "d.html"):
        task_id = "0x" + round_.facts.task_id.hex().upper()
        ran = command("audit", task_id, "--chain", net.chain_urls[0], "--json", "--out", tmp_path / name)
        assert "Round 2: recomputed FAIL" in (tmp_path / name).read_text()
    dossier = json.loads(ran.out)
    assert [report["verdict"] for report in dossier["rounds"]] == ["PASS", "FAIL"]
    assert (ran.code, dossier["verdict"], len(dossier["metrics"])) == (0, "FAIL", 6)


def test_a_duty_is_what_the_chain_accepted(net, bench):
    case, *_ = serve_duty(net, bench)
    dossier = case.audit(chain=net.chain_urls, strict=True)
    assert dossier.ok
    assert set(having(dossier, "SKIPPED")) == {"replay"}
    assert any(statement.startswith("The chain holds") for statement in dossier.proves)


def test_a_consistent_forgery_passes_offline_and_fails_against_the_chain(net, bench, tmp_path):
    case, operator, expiries = serve_duty(net, bench)
    case.ours, impostor = noisy(case.worker, 5), Operator(operator.operator_key, SigningKey())
    forged = make_receipt(bench.model, case.task.facts, case.ours, case.worker, impostor, expiries)
    assert case.audit(case.save(tmp_path, forged), strict=True).ok
    failed = having(case.audit(tmp_path, chain=net.chain_urls), "FAIL")
    assert set(failed) == {"chain_key", "chain_commit", "chain_reveal"}


def test_the_chain_binds_the_thresholds_and_the_tasks_facts(net, bench, tmp_path):
    case, *_ = serve_duty(net, bench)
    profile, facts = case.receipt.profile, case.receipt.task.replace(input_hash=bytes(32))
    loose = profile.replace(
        verification_thresholds=profile.verification_thresholds.replace(pass_min_finite_count=1)
    )
    folder = case.save(tmp_path, case.receipt.replace(profile=loose, task=facts))
    failed = having(audit(folder, Sources(chain=tuple(net.chain_urls))), "FAIL")
    assert set(failed) == {"chain_task", "chain_profile"}
    assert "pass_min_finite_count" in failed["chain_profile"].detail


def test_a_reveal_that_has_not_landed_fails_only_once_the_round_closes(net, bench):
    case, *_ = serve_duty(net, bench, reveal=False)
    assert set(having(case.audit(chain=net.chain_urls), "UNAVAILABLE")) == {"chain_reveal"}
    net.step(20)
    assert set(having(case.audit(chain=net.chain_urls), "FAIL")) == {"chain_reveal"}


def test_a_chain_that_is_down_or_has_cleaned_up_is_unavailable(net, bench, command):
    case, *_ = serve_duty(net, bench)
    arguments = "audit", case.receipt.task_id.hex(), "--chain", net.chain_urls[0]
    net.faults.endpoints_down = {0, 1}
    dossier = case.audit(chain=net.chain_urls)
    net.heal()
    assert dossier.ok
    assert "/TrueOpen/task/v1/task/0x" in having(dossier, "UNAVAILABLE")["chain_commit"].by_hand
    net.step(1200)
    assert "cleaned this Task up" in command(*arguments).out
    assert (command(*arguments).code, command(*arguments, "--strict").code) == (0, 1)


def test_an_unknown_task_or_no_endpoint_exits_2(net, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for ran, cause in (
        (command("audit", "ab" * 32, "--chain", net.chain_urls[0]), "has no Task"),
        (command("audit", "ab" * 32), "--chain"),
    ):
        assert (ran.code, cause in ran.err) == (2, True)


def test_unavailability_without_its_reports_fails_the_gate(net, bench):
    round_ = start(net, bench.case(), REPORT, SILENT, SILENT)
    net.step(25)
    round_.outcome = RoundOutcome("VERIFY_UNAVAILABLE", "NONE")
    assert "1 of 3 reported" in having(audit_id(net, round_), "FAIL")["round1_quorum_gate"].detail


def test_accepted_value_evidence_fails_that_verifier(net, bench):
    round_ = start(net, bench.case(), PASS, PASS, PASS)
    net.step(3)
    proved = Contradiction(ContradictionKind.VERIFIER_VALUE_MISMATCH, 4, "")
    round_.contradicted[round_.selected[2]] = {4: Proof(proved, net.height)}
    assert set(having(audit_id(net, round_), "FAIL")) == {"round1_verifier2_leaves"}


def test_a_last_resort_is_told_from_a_reject_on_the_chain(net, bench):
    case, *_ = serve_duty(net, bench, compared=False)
    dossier = case.audit(chain=net.chain_urls, strict=True)
    assert (dossier.ok, dossier.headlines[0].title) == (True, "Nothing was compared")
    conducts = [seat.conduct for seat in dossier.rounds[0].verifiers]
    assert conducts == ["REJECT, with nothing compared", "PASS", "REJECT"]


def test_a_duty_is_audited_across_one_rotation_but_not_two(net, bench):
    case, operator, _ = serve_duty(net, bench)
    for status in ("PASS", "UNAVAILABLE"):
        net.rotate(operator.address, SigningKey().public_key, at=net.height + 1)
        net.step(2)
        assert "chain_key" in having(case.audit(chain=net.chain_urls), status)


def test_the_start_of_an_id_finds_the_nodes_own_duty(net, bench, command, tmp_path, monkeypatch):
    case, operator, _ = serve_duty(net, bench)
    state, prefix = tmp_path / "state", case.receipt.task_id.hex()[:12]
    record = DutyRecord(case.receipt.task_id.hex(), 1, Step.REVEALED)
    with Journal(state) as journal:
        journal.put(record, net.height)
    forged = Assessment.of([Finding(id="sampling", status="fail", message="not drawn from the model")])
    case.save(record.receipt_folder(state), case.receipt.replace(assessment=forged))
    write_task(record.task_folder(state), case.task, bench.model)
    monkeypatch.chdir(tmp_path)
    assert "--config" in command("audit", prefix).err
    (tmp_path / "verifier.toml").write_text(
        f'operator = "{operator.address}"\nstate_dir = "state"\n'
        f'[chain]\nid = "{net.params.chain_id}"\nendpoints = ["{net.chain_urls[0]}"]\n'
    )
    public = json.loads(command("audit", prefix, "--json").out)
    assert (public["subject"], public["verdict"], public["task_id"]) == ("task", "PASS", record.task_id)
    assert public["headlines"][0]["title"] == "Rejected by the assessment"
    whole = json.loads(command("audit", prefix, "--show-text", "--strict", "--json").out)
    assert (whole["subject"], whole["ok"], whole["text"]["prompt"]) == ("receipt", True, PROMPT)
    assert command("trace", prefix).code == command("audit", prefix, "--open", 0, "--json").code == 0
    assert (command("audit", "0" * 12).code, command("trace", "ab" * 32).code) == (2, 2)
