"""An adversary who can read a node's receipts, and tries value evidence on every position of each reveal.

On the real chain nobody can make a Verifier open its leaves. But whoever did get them could jail it for
any that contradict each other, so here every reveal is put to that test.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from verifier.devnet.chain import duties
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.params import MAX_EVIDENCE_POSITIONS
from verifier.devnet.chain.state import Round
from verifier.devnet.ledger import Ledger
from verifier.errors import BadInput, InvalidEvidence
from verifier.node.journal.record import DutyRecord, Step
from verifier.protocol.bundles import Bundle
from verifier.protocol.profile import EvidenceKind
from verifier.protocol.value_evidence import CommittedLeaves, ContradictionKind
from verifier.protocol.values import Values
from verifier.protocol.worker import value_commitment
from verifier.protocol.worker_values import decode_worker_values, worker_value_root
from verifier.task.receipt import read_values


def receipt_folder(state_dir: Path, task_id: bytes, verify_round: int) -> Path:
    return DutyRecord(task_id.hex(), verify_round, Step.CLOSED).receipt_folder(state_dir)


class Accuser:
    def __init__(self, chain: Chain, ledger: Ledger, worker_values: Mapping[bytes, Bundle]) -> None:
        self.state_dirs: dict[str, Path] = {}  # by operator
        self._chain, self._ledger, self._worker_values = chain, ledger, worker_values
        chain.watchers.append(self._follow)

    def examine(self, round_: Round, operator: str, own: Values) -> None:
        """`own` holds the values that the operator committed to."""
        facts, reveal = round_.facts, round_.reveals[operator].message
        entry = self._ledger.duty(facts.task_id, operator, round_.number)
        if (worker := self._provable_values(round_, own)) is None:
            return self._ledger.note_audit(entry, [])
        try:
            leaves = CommittedLeaves.of_reveal(facts, round_.profile, worker, reveal, own)
            shown = [
                one for one in leaves.contradictions() if one.kind != ContradictionKind.WORKER_VALUES_INVALID
            ]
        except InvalidEvidence as error:
            return self._ledger.note_audit(entry, [error.reason])
        if shown := shown[:MAX_EVIDENCE_POSITIONS]:
            evidence = leaves.evidence([one.position for one in shown])
            self._chain.send(partial(duties.accept_value_evidence, self._chain, evidence))
        return self._ledger.note_audit(entry, [f"position {one.position}: {one.reason}" for one in shown])

    def _provable_values(self, round_: Round, own: Values) -> Values | None:
        """None if the Worker's leaves do not open beside the Verifier's: then nothing can be proved."""
        facts, scope = round_.facts, round_.facts.worker_scope()
        artifact = self._worker_values[facts.task_id].artifacts.get("worker_values", b"")
        try:
            worker = decode_worker_values(scope, artifact, len(own), own.top_k)
        except InvalidEvidence:
            return None
        root = worker_value_root(scope, worker)
        opened = value_commitment(scope, facts.evidence_schema_hash, root, len(artifact))
        is_committed = opened == facts.commitment(EvidenceKind.WORKER_VALUE_OPENING).evidence_hash_or_root
        return worker if is_committed and (worker.token_ids == own.token_ids).all() else None

    def _follow(self, event: Event, round_: Round) -> None:
        if event == Event.CLOSED:
            for operator in round_.reveals.keys() & self.state_dirs.keys():
                self._look(round_, operator)

    def _look(self, round_: Round, operator: str) -> None:
        """A node writes its receipt some time after it reveals, so look again at every block."""
        chain, task_id = self._chain, round_.facts.task_id
        if task_id not in self._worker_values:
            return
        try:
            own, _ = read_values(receipt_folder(self.state_dirs[operator], *round_.seat))
        except (BadInput, OSError):
            chain.at(chain.height + 1, partial(self._look, round_, operator))
        else:
            self.examine(round_, operator, own)
