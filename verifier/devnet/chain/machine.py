"""Blocks, and the life of a Task from its Worker's receipt to its terminal summary. No clock, no network."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum, auto

from verifier.devnet.chain.hub import Hub
from verifier.devnet.chain.params import VERIFIERS_PER_ROUND, WINDOW_MAX, WINDOW_MIN, WINDOW_RATIO_PPM, Params
from verifier.devnet.chain.rules import Effect, Refused, demand, found
from verifier.devnet.chain.state import EXPLICIT, Clock, Conduct, Round, Task
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import RoundOutcome, close_round, quorum
from verifier.protocol.values import SCALE

_UNAVAILABLE = RoundOutcome("VERIFY_UNAVAILABLE", "INSUFFICIENT_VERIFIER")
_NOBODY = RoundOutcome("VERIFY_FAILED", "INSUFFICIENT_VERIFIER")


class Event(Enum):
    OPENED = auto()  # for handraises; a round whose Verifiers are assigned directly skips this and DRAWN
    DRAWN = auto()
    SELECTED = auto()
    REVEALING = auto()
    CLOSED = auto()
    PRUNED = auto()  # evidence retention is over


class Chain:
    def __init__(self, params: Params) -> None:
        self.params = params
        self.hub = Hub(params)
        self.tasks: dict[bytes, Task] = {}
        self.watchers: list[Callable[[Event, Round], None]] = []
        self.refusals: deque[tuple[int, Refused]] = deque(maxlen=100)  # of relayed messages, by height
        self._mempool: list[Callable[[], Effect]] = []
        # A block touches only what is due in it, however many Tasks there have been.
        self._due: defaultdict[int, list[Effect]] = defaultdict(list)

    @property
    def height(self) -> int:
        return self.hub.height

    def send(self, rule: Callable[[], Effect]) -> None:
        """Queue a message. It is checked, and takes effect, in the next block."""
        self._mempool.append(rule)

    def at(self, height: int, effect: Effect) -> None:
        """Run after that block's messages, so that one included at its deadline counts."""
        assert height > self.height
        self._due[height].append(effect)

    def step(self) -> None:
        self.hub.height += 1
        included, self._mempool = self._mempool, []
        for rule in included:
            try:
                rule()()
            except Refused as refusal:
                self.refusals.append((self.height, refusal.with_traceback(None)))
        for effect in self._due.pop(self.height, ()):
            effect()

    def task(self, task_id: bytes) -> Task:
        """A Task whose details are still kept."""
        task = self.tasks.get(task_id)
        return found(None if task and task.compacted_height else task, f"task {task_id.hex()}")

    def round(self, task_id: bytes, verify_round: int) -> Round:
        return found(self.task(task_id).rounds.get(verify_round), f"verification round {verify_round}")

    def accept_receipt(self, facts: TaskFacts, verifiers: Sequence[str] | None = None) -> Effect:
        """Open round 1. With `verifiers` there are no handraises; if it is empty, they are drawn at once."""
        demand(facts.chain_id == self.params.chain_id, f"the Task is for chain {facts.chain_id!r}")
        demand(facts.task_id not in self.tasks, "the Task already exists")
        found(self.hub.profiles.get((facts.model_id, facts.profile_version)), "the Task's Profile")
        self._demand_assignable(verifiers, {facts.worker_address})

        def apply() -> None:
            task = self.tasks[facts.task_id] = Task({})
            self._open(task, facts.replace(verify_round=1), {facts.worker_address}, verifiers)

        return apply

    def challenge(self, task_id: bytes, verifiers: Sequence[str] | None = None) -> Effect:
        task = self.task(task_id)
        demand(task.rounds[1].verdict in EXPLICIT, "only a closed round with PASS or FAIL can be challenged")
        demand(2 not in task.rounds, "the Task has been challenged already")
        demand(not task.rounds_closed_height, "the challenge window has closed")
        excluded = {task.facts.worker_address, *task.rounds[1].selected}
        self._demand_assignable(verifiers, excluded)
        return lambda: self._open(task, task.facts.replace(verify_round=2), excluded, verifiers)

    def begin_reveal(self, round_: Round) -> None:
        round_.reveal_height = self.height
        in_round_1 = self.height + self.params.reveal_window_blocks
        round_.reveal_deadline = in_round_1 if round_.number == 1 else round_.verify_deadline
        self.at(round_.reveal_deadline, lambda: self.close(round_))
        self._emit(Event.REVEALING, round_)

    def close(self, round_: Round, outcome: RoundOutcome | None = None) -> None:
        if round_.closed_height:
            return
        votes = {round_.selected.index(operator): vote for operator, vote in round_.votes.items()}
        round_.outcome = outcome or close_round(len(round_.selected), votes)
        round_.closed_height = self.height
        task = self.tasks[round_.facts.task_id]
        for operator in round_.selected:
            del self.hub.nodes[operator].open_duties[round_.facts.task_id]
        if round_.number == 1 and round_.verdict in EXPLICIT:
            task.challenge_close_height = self.height + self.params.challenge_open_window_blocks
            self.at(task.challenge_close_height, lambda: None if 2 in task.rounds else self._end_rounds(task))
        else:
            self._end_rounds(task)
        self._emit(Event.CLOSED, round_)

    def _demand_assignable(self, verifiers: Sequence[str] | None, excluded: set[str]) -> None:
        demand(len(set(verifiers or ())) == len(verifiers or ()), "a Verifier is named twice")
        for operator in verifiers or ():
            demand(not self.hub.node(operator).banned, f"{operator} is tombstoned")
            demand(operator not in excluded, f"{operator} has already had a part in this Task")

    def _open(
        self, task: Task, facts: TaskFacts, excluded: set[str], verifiers: Sequence[str] | None
    ) -> None:
        hub = self.hub
        eligible = [name for name, node in hub.nodes.items() if hub.may_verify(node, facts.model_id)]
        round_ = task.rounds[facts.verify_round] = Round(
            facts,
            hub.profiles[facts.model_id, facts.profile_version].profile,
            tuple(hub.builders),
            Clock.of(self.params, facts.verify_round, self.height),
            [operator for operator in eligible if operator not in excluded],
        )
        clock = round_.clock
        self.at(clock.assignment_deadline, lambda: None if round_.selected else self._give_up(round_))
        if verifiers is None:
            self.at(clock.window_drawn, lambda: self._draw_window(round_))
            self.at(clock.selection, lambda: self._draw_verifiers(round_))
            self._emit(Event.OPENED, round_)
            return
        round_.window = round_.hands = list(verifiers or round_.eligible)
        if verifiers:
            self._select(round_, verifiers)
        else:
            self._draw_verifiers(round_)

    def _give_up(self, round_: Round) -> None:
        self.close(round_, _NOBODY if round_.number == 1 else _UNAVAILABLE)

    def _draw_window(self, round_: Round) -> None:
        eligible = round_.eligible
        size = min(max(WINDOW_MIN, len(eligible) * WINDOW_RATIO_PPM // SCALE), WINDOW_MAX, len(eligible))
        round_.window = _beacon(round_, b"window").sample(eligible, size)
        self._emit(Event.DRAWN, round_)

    def _draw_verifiers(self, round_: Round) -> None:
        """A weighted draw without replacement, in which each jail halves a node's weight."""
        hub, beacon = self.hub, _beacon(round_, b"selection")
        nodes = [node for name, node in hub.nodes.items() if name in round_.hands]
        able = [node for node in nodes if hub.may_verify(node, round_.facts.model_id)]
        able.sort(key=lambda node: beacon.expovariate(1) * 2 ** min(node.jail_count, 64))
        if len(able) >= VERIFIERS_PER_ROUND:
            self._select(round_, [node.operator for node in able[:VERIFIERS_PER_ROUND]])

    def _select(self, round_: Round, verifiers: Sequence[str]) -> None:
        params = self.params
        round_.selected, round_.selected_height = tuple(verifiers), self.height
        if round_.number == 1:
            round_.commit_deadline = self.height + params.commit_window_blocks
            round_.verify_deadline = self.height + params.collection_window_blocks
        else:
            round_.commit_deadline = self.height + params.challenge_commit_window_blocks
            round_.verify_deadline = round_.commit_deadline + params.challenge_reveal_window_blocks
        for operator in verifiers:
            node = self.hub.nodes[operator]
            node.open_duties[round_.facts.task_id] = round_.number
            node.liabilities += 1
        self.at(round_.commit_deadline, lambda: self._end_commits(round_))
        self._emit(Event.SELECTED, round_)

    def _end_commits(self, round_: Round) -> None:
        if round_.reveal_height:
            return
        if round_.reports_confirm_unavailability():
            round_.unavailable = True
            self.close(round_, _UNAVAILABLE if round_.number == 1 else None)
        elif len(round_.commits) < quorum(len(round_.selected)):
            self.close(round_)
        else:
            self.begin_reveal(round_)

    def _end_rounds(self, task: Task) -> None:
        task.rounds_closed_height = self.height
        self.at(self.height + self.params.settle_margin_blocks, lambda: self._settle(task))

    def _settle(self, task: Task) -> None:
        """Faults and credit count only now, which can be a whole challenge window after the round closed."""
        task.finality_height = self.height
        overturned = task.rounds[1].cluster if task.challenge_outcome == "DIVERGED" else []
        for round_ in task.rounds.values():
            for operator in round_.selected:
                node, conduct = self.hub.nodes[operator], round_.conduct(operator)
                node.liabilities -= 1
                if conduct.is_fault or operator in overturned:
                    self.hub.punish(node)
                elif conduct == Conduct.REVEALED:
                    self.hub.credit(node, task.facts.model_id)
        self.at(self.height + self.params.max_evidence_retention_blocks, lambda: self._compact(task))

    def _compact(self, task: Task) -> None:
        task.compacted_height = self.height
        for round_ in task.rounds.values():
            self._emit(Event.PRUNED, round_)
        forgotten = self.height + self.params.task_terminal_summary_retention_blocks
        self.at(forgotten, lambda: self.tasks.__delitem__(task.facts.task_id))

    def _emit(self, event: Event, round_: Round) -> None:
        for watcher in self.watchers:
            watcher(event, round_)


def _beacon(round_: Round, purpose: bytes) -> random.Random:
    """Seeded by the Task, so that a seeded run draws the same Verifiers each time."""
    return random.Random(round_.facts.task_id + bytes([round_.number]) + purpose)
