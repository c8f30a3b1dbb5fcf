"""Value evidence, tried on every reveal whose leaves the devnet can read."""

from dataclasses import replace

import numpy as np
import pytest

from support.devnet import World, bundled_model
from verifier.devnet import accuser
from verifier.devnet.chain import duties
from verifier.devnet.chain.rules import Refused, TooEarly
from verifier.devnet.commit import Generation, commit_task
from verifier.devnet.peers import Ballot, Script
from verifier.protocol import result, value_evidence
from verifier.protocol.comparison import compare
from verifier.protocol.generation import FinishReason
from verifier.protocol.messages import result_commitment
from verifier.protocol.values import Values, verifier_value_root
from verifier.task.receipt import VALUES_FILE, pack_values

PROFILE, COUNT, SALT = bundled_model().profile, 20, b"s" * 32
BOND = 10**9


def values(best):
    """Each emitted token leads its list, with this logprob."""
    steps, tokens = np.arange(PROFILE.required_top_k), np.arange(COUNT, dtype=np.uint32)
    ranks, top = np.ones(COUNT, np.uint32), np.tile(best - steps * 10**6, (COUNT, 1))
    ids = (tokens[:, None] + steps).astype(np.uint32)
    return Values(tokens, top[:, 0].copy(), ranks, ids, top, np.zeros(COUNT, bool), np.ones(COUNT, bool))


OWN, HONEST, HUGE = values(-(10**5)), values(-(10**5) - 1), values(2**63 - 1)


class Case:
    """A round in which the first Verifier reveals real leaves."""

    def __init__(self, folder, worker):
        self.world = world = World(Script("silent"), Script(), Script())
        task = commit_task(
            Generation(b"a", [1], worker.token_ids, worker, b"b", FinishReason.USER_STOP, 99), PROFILE
        )
        self.name, self.folder, self.worker = world.names[0], folder, worker
        accuser.Accuser(world.chain, world.ledger, {task.facts.task_id: task.values}).state_dirs[
            self.name
        ] = folder
        self.round = world.open(task.facts)
        self.entry = world.ledger.duty(task.facts.task_id, self.name)

    def reveal(self, compared):
        world, scope = self.world, self.round.facts.verifier_scope(self.name)
        root, commit = verifier_value_root(scope, OWN), Ballot(self.round, world.peers[0].operator).commit()
        world.include(world.resign(commit, commit_hash=result_commitment(scope, root, SALT)))
        built = result.build_result(self.round.facts, PROFILE, self.name, OWN, root, compared)
        world.include(world.resign(built.reveal(SALT, 1, 999)))
        return self

    def keep_receipt(self, own=OWN):
        folder = accuser.receipt_folder(self.folder, *self.round.seat)
        folder.mkdir(parents=True)
        (folder / VALUES_FILE).write_bytes(pack_values(own, self.worker))
        return self

    def settle(self):
        self.world.settle(self.round)
        return self.world.jails()[0], self.world.nodes[0].bond


@pytest.mark.parametrize(("worker", "is_compared"), [(HONEST, True), (HUGE, True), (HONEST, False)])
def test_an_exact_reveal_and_one_that_compares_nothing_cannot_be_faulted(tmp_path, worker, is_compared):
    case = Case(tmp_path, worker).reveal(worker if is_compared else None)
    case.world.step(3)
    assert not case.entry.audited
    assert case.keep_receipt().settle() == (0, BOND)
    assert (case.entry.audited, case.entry.contradictions) == (True, [])


def test_a_saturated_difference_is_jailed_and_slashed_and_the_verdict_stays(tmp_path, monkeypatch):
    for module in (result, value_evidence):
        monkeypatch.setattr(module, "compare", lambda *sides: replace(compare(*sides), saturated=True))
    case = Case(tmp_path, HUGE).reveal(HUGE).keep_receipt()
    assert case.settle() == (1, BOND - BOND * 3 // 100 * 3 // 100)
    assert len(case.entry.contradictions) == len(case.round.contradicted[case.name]) == COUNT
    assert (case.round.verdict, case.world.ledger.totals[case.name].faults) == ("PASS", 1)


def test_a_receipt_that_is_not_what_was_revealed_is_a_trouble(tmp_path):
    case = Case(tmp_path, HONEST).reveal(HONEST).keep_receipt(HONEST)
    assert case.settle() == (0, BOND)
    assert (
        list(case.world.ledger.troubles) == [case.entry] and "revealed roots" in case.entry.contradictions[0]
    )


def test_evidence_against_a_worker_needs_the_reveal_phase_and_its_window(tmp_path):
    unranked = replace(HONEST, rank=np.zeros(COUNT, np.uint32))
    case = Case(tmp_path, unranked)
    chain, facts = case.world.chain, case.round.facts
    evidence = value_evidence.CommittedLeaves.of_worker(facts, PROFILE, unranked).evidence([3])
    with pytest.raises(TooEarly):
        duties.accept_value_evidence(chain, evidence)
    case.reveal(unranked).keep_receipt()
    with pytest.raises(Refused, match="invalid value evidence"):
        duties.accept_value_evidence(chain, replace(evidence, worker_value_root=bytes(32)))
    duties.accept_value_evidence(chain, evidence)()
    assert case.settle() == (0, BOND) and list(case.round.contradicted) == [facts.worker_address]
    with pytest.raises(Refused, match="window has closed"):
        duties.accept_value_evidence(chain, evidence)
