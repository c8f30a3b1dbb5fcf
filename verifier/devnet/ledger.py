"""What each Verifier did, including what the chain never saw. A soak is judged by this."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.state import Conduct, Round
from verifier.protocol.judgment import Verdict
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.protocol.summary import MetricSummary

Key = tuple[bytes, int, str]  # Task id, round, operator


@dataclass
class Entry:
    """One operator's part in one round. Times are `time.time()`, which other processes share."""

    task_id: bytes
    verify_round: int
    operator: str
    selected_height: int
    selected_at: float
    commit_deadline: int
    first_commit_at: float | None = None  # on any route, whether or not it was accepted
    # Filled in when the round closes.
    conduct: Conduct | None = None
    commit_height: int | None = None
    report_height: int | None = None
    reveal_height: int | None = None
    reveal_deadline: int | None = None
    report: bytes | None = None  # its bitmap
    vote: Verdict | None = None
    summary: MetricSummary | None = None
    # Filled in later.
    audited: bool = False  # the leaves under its reveal were opened, and value evidence was tried on each
    contradictions: list[str] = field(default_factory=list)  # what that found
    pay: int | None = None  # at settlement
    # Routes are "builder", "finalize", "transaction" and "simulate".
    commit_routes: set[str] = field(default_factory=set)
    reveal_routes: set[str] = field(default_factory=set)
    conflicts: set[str] = field(default_factory=set)  # such as "commit by builder"
    early_salts: set[str] = field(default_factory=set)
    first_seen: dict[tuple[str, int | None], bytes] = field(default_factory=dict, repr=False)


@dataclass
class Totals:
    """Counts of duties. Each closed one is in exactly one of revealed, reported, stranded and missed."""

    selected: int = 0
    revealed: int = 0
    reported: int = 0
    unexcused: int = 0  # of the reported
    stranded: int = 0
    missed: int = 0
    conflicting: int = 0
    early_salts: int = 0
    audited: int = 0  # of the revealed
    contradicted: int = 0  # of the audited
    pay: int = 0  # uusdc, from the settled

    @property
    def faults(self) -> int:
        """Duties that the chain jails for."""
        return self.unexcused + self.stranded + self.missed + self.contradicted


class Ledger:
    def __init__(self, chain: Chain) -> None:
        self.duties: dict[Key, Entry] = {}  # until the Task's evidence retention ends
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)  # by operator, for good
        self.troubles: deque[Entry] = deque(maxlen=100)  # the latest with a fault, conflict or early salt
        self.on_close: list[Callable[[Entry], None]] = []
        self._chain = chain
        chain.watchers.append(self._follow)

    def duty(self, task_id: bytes, operator: str, verify_round: int = 1) -> Entry:
        return self.duties[task_id, verify_round, operator]

    def saw(self, message: VerifyCommit | ResultReceipt, route: str) -> None:
        """Called as a message arrives, before anything can refuse or drop it."""
        duty = self.duties.get((message.task_id, message.verify_round, message.verifier_operator_address))
        if duty is None:
            return
        totals, kind = self.totals[duty.operator], "commit" if isinstance(message, VerifyCommit) else "reveal"
        if kind == "commit":
            duty.commit_routes.add(route)
            duty.first_commit_at = duty.first_commit_at or time.time()
        else:
            duty.reveal_routes.add(route)
            if not self._chain.round(duty.task_id, duty.verify_round).reveal_height:
                totals.early_salts += not duty.early_salts
                duty.early_salts.add(route)
                self._flag(duty)
        # A message must be signed again after a key rotation, but what it says must stay.
        unsigned = message.replace(service_authorization_nonce=0, expiry_height=0).signing_digest()
        forms = {
            (kind, None): unsigned,
            (kind, message.service_authorization_nonce): message.signing_digest() + message.service_signature,
        }
        if [key for key, form in forms.items() if duty.first_seen.setdefault(key, form) != form]:
            totals.conflicting += not duty.conflicts
            duty.conflicts.add(f"{kind} by {route}")
            self._flag(duty)

    def note_audit(self, entry: Entry, contradictions: list[str]) -> None:
        entry.audited, entry.contradictions = True, contradictions
        totals = self.totals[entry.operator]
        totals.audited += 1
        if contradictions:
            totals.contradicted += 1
            self._flag(entry)

    def _follow(self, event: Event, round_: Round) -> None:
        for operator in round_.selected:
            key = round_.facts.task_id, round_.number, operator
            if event == Event.SELECTED:
                self.duties[key] = Entry(*key, round_.selected_height, time.time(), round_.commit_deadline)
                self.totals[operator].selected += 1
            elif event == Event.CLOSED:
                self._close(self.duties[key], round_)
            elif event == Event.SETTLED:
                pay = self.duties[key].pay = round_.pay.get(operator, 0)
                self.totals[operator].pay += pay
            elif event == Event.PRUNED:
                del self.duties[key]

    def _close(self, duty: Entry, round_: Round) -> None:
        duty.commit_height, duty.report_height, duty.reveal_height = (
            rows[duty.operator].height if duty.operator in rows else None
            for rows in (round_.commits, round_.reports, round_.reveals)
        )
        duty.reveal_deadline = round_.reveal_deadline or None
        if report := round_.reports.get(duty.operator):
            duty.report = report.message
        if reveal := round_.reveals.get(duty.operator):
            duty.vote, duty.summary = round_.votes[duty.operator].verdict, reveal.message.metric_summary
        conduct = duty.conduct = round_.conduct(duty.operator)
        totals = self.totals[duty.operator]
        totals.revealed += conduct == Conduct.REVEALED
        totals.reported += conduct in (Conduct.EXCUSED, Conduct.UNEXCUSED)
        totals.unexcused += conduct == Conduct.UNEXCUSED
        totals.stranded += conduct == Conduct.STRANDED
        totals.missed += conduct == Conduct.MISSED
        if conduct.is_fault:
            self._flag(duty)
        for listener in self.on_close:
            listener(duty)

    def _flag(self, duty: Entry) -> None:
        if not any(known is duty for known in self.troubles):
            self.troubles.append(duty)
