"""Blocks, and the life of a Task from its dispatch to its terminal summary. No clock, no network."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial

from verifier.devnet.chain import draws
from verifier.devnet.chain.hub import Hub
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rules import Effect, Refused, Rule, all_of, demand, found, no_effect
from verifier.devnet.chain.settlement import settle
from verifier.devnet.chain.state import EXPLICIT, Clock, Round, Task, Terms
from verifier.protocol.facts import TaskFacts
from verifier.protocol.judgment import RoundOutcome, close_round, quorum

_UNAVAILABLE = RoundOutcome("VERIFY_UNAVAILABLE", "INSUFFICIENT_VERIFIER")


class Event(Enum):
    OPENED = auto()  # for handraises; a round whose Verifiers are assigned directly skips this and DRAWN
    DRAWN = auto()
    SELECTED = auto()
    DESERTED = auto()  # the draw selected nobody, and the round will idle until its assignment deadline
    REVEALING = auto()
    CLOSED = auto()
    SETTLED = auto()
    PRUNED = auto()  # evidence retention is over


class Chain:
    def __init__(self, params: Params) -> None:
        self.hub = Hub(params)
        self.params_version = 0
        self.tasks: dict[bytes, Task] = {}
        self.watchers: list[Callable[[Event, Round], None]] = []
        self.refusals: deque[tuple[int, Refused]] = deque(maxlen=100)  # of relayed messages, by height
        self._mempool: list[Rule] = []
        # A block touches only what is due in it, however many Tasks there have been.
        self._due: defaultdict[int, list[Effect]] = defaultdict(list)

    @property
    def params(self) -> Params:
        """What a new Task would freeze."""
        return self.hub.params

    @property
    def height(self) -> int:
        return self.hub.height

    def send(self, rule: Rule) -> None:
        """Queue a message. It is checked, and takes effect, in the next block."""
        self._mempool.append(rule)

    def at(self, height: int, effect: Effect) -> None:
        """Run after that block's messages, so that one included at its deadline counts."""
        assert height > self.height
        self._due[height].append(effect)

    def step(self) -> None:
        self.hub.begin_block()
        included, self._mempool = self._mempool, []
        for rule in included:
            try:
                rule()()
            except Refused as refusal:
                self.refusals.append((self.height, refusal.with_traceback(None)))
        for effect in self._due.pop(self.height, ()):
            effect()

    def reset(self) -> None:
        """A new genesis, which keeps the participants, their bonds and their balances."""
        hub, nodes = self.hub, list(self.hub.nodes.values())
        self.tasks.clear()
        self._mempool.clear()
        self._due.clear()
        hub.height, hub.nodes, hub.earnings = 1, {}, {}
        for node in nodes:
            hub.enrol(node.operator, node.service_pubkey, node.bond).immune = node.immune
        for account in hub.accounts.values():
            account.sequence = 0

    def find(self, task_id: bytes) -> Task | None:
        """A Task, even one of which only the terminal summary is left."""
        return self.tasks.get(task_id)

    def task(self, task_id: bytes) -> Task:
        """A Task whose details are still kept."""
        task = self.find(task_id)
        return found(None if task and task.compacted_height else task, f"task 0x{task_id.hex()}")

    def round(self, task_id: bytes, verify_round: int) -> Round:
        """Round 1 exists from the Worker's receipt."""
        round_ = self.task(task_id).rounds.get(verify_round)
        is_open = round_ and round_.clock.opened <= self.height
        return found(round_ if is_open else None, f"verification round {verify_round}")

    def record(
        self,
        facts: TaskFacts,
        verifiers: Sequence[str] | None = None,
        *,
        dispatcher: int = 0,
        receipt_delay: int = 0,
    ) -> Effect:
        """A Builder's record of the dispatch, and `receipt_delay` blocks later the Worker's receipt.

        With `verifiers` there are no handraises. If it is empty, they are drawn at once from the eligible.
        """
        hub, members = self.hub, self.hub.builder_set
        demand(facts.chain_id == self.params.chain_id, f"the Task is for chain {facts.chain_id!r}")
        demand(facts.task_id not in self.tasks, "the Task already exists")
        model = found(hub.profiles.get((facts.model_id, facts.profile_version)), "the Task's Profile")
        self._demand_assignable(verifiers, {facts.worker_address})
        first = dispatcher % len(members)

        def apply() -> None:
            terms = Terms(
                record_height=self.height,
                params=self.params,
                params_version=self.params_version,
                profile=model.profile,
                builders=members[first:] + members[:first],
                builder_set=members,
                pool=hub.pool,
                generated_token_count=facts.generated_token_count,
            )
            clock = Clock.of(self.params, 1, self.height + receipt_delay)
            round_ = Round(facts.replace(verify_round=1), terms, clock)
            self.tasks[facts.task_id] = Task({1: round_})
            accept_receipt = partial(self._open, round_, {facts.worker_address}, verifiers)
            self.at(clock.opened, accept_receipt) if receipt_delay else accept_receipt()

        return apply

    def challenge(
        self,
        task_id: bytes,
        verifiers: Sequence[str] | None = None,
        *,
        opener: str | None = None,
        max_debit: int = 0,
    ) -> Effect:
        """Open round 2, without asking whether anyone is left to serve it. With no `opener` it is free."""
        task = self.task(task_id)
        demand(task.rounds[1].verdict in EXPLICIT, "only a closed round with PASS or FAIL can be challenged")
        demand(2 not in task.rounds, "the Task has been challenged already")
        is_open = self.height <= task.challenge_close_height and not task.rounds_closed_height
        demand(is_open, "the challenge window has closed")
        excluded, lock = {task.facts.worker_address, *task.rounds[1].selected}, task.terms.challenge_lock
        self._demand_assignable(verifiers, excluded)
        demand(not opener or lock <= max_debit, f"max_total_debit is below the required lock {lock}")

        def apply() -> None:
            clock = Clock.of(task.terms.params, 2, self.height)
            task.rounds[2] = Round(task.facts.replace(verify_round=2), task.terms, clock)
            task.challenger = opener
            self._open(task.rounds[2], excluded, verifiers)

        return all_of(self.hub.debit(opener, lock) if opener else no_effect, apply)

    def begin_reveal(self, round_: Round) -> None:
        round_.reveal_height = self.height
        in_round_1 = self.height + round_.terms.params.reveal_window_blocks
        round_.reveal_deadline = in_round_1 if round_.number == 1 else round_.verify_deadline
        self.at(round_.reveal_deadline, partial(self.close, round_))
        self._emit(Event.REVEALING, round_)

    def close(self, round_: Round, outcome: RoundOutcome | None = None) -> None:
        if round_.closed_height:
            return
        votes = {round_.selected.index(operator): vote for operator, vote in round_.votes.items()}
        round_.outcome = outcome or close_round(len(round_.selected), votes)
        round_.closed_height = self.height
        for operator in round_.selected:
            del self.hub.nodes[operator].open_duties[round_.facts.task_id]
        self._emit(Event.CLOSED, round_)
        self._end_rounds(self.tasks[round_.facts.task_id])

    def _demand_assignable(self, verifiers: Sequence[str] | None, excluded: set[str]) -> None:
        demand(len(set(verifiers or ())) == len(verifiers or ()), "a Verifier is named twice")
        for operator in verifiers or ():
            demand(not self.hub.node(operator).banned, f"{operator} is tombstoned")
            self.hub.living_node(operator)
            demand(operator not in excluded, f"{operator} has already had a part in this Task")

    def _open(self, round_: Round, excluded: set[str], verifiers: Sequence[str] | None) -> None:
        candidates = [operator for operator in self.hub.nodes if operator not in excluded]
        round_.eligible = [one for one in candidates if draws.is_eligible(self.hub, round_, one)]
        if verifiers is None:
            self.at(round_.clock.window_drawn, partial(self._draw_window, round_))
            self.at(round_.clock.selection, partial(self._select, round_))
            self._emit(Event.OPENED, round_)
        else:
            round_.clock = round_.clock.without_handraises()
            round_.window = round_.hands = list(verifiers or round_.eligible)
            self._select(round_, verifiers)

    def _draw_window(self, round_: Round) -> None:
        round_.window = draws.draw_window(round_)
        self._emit(Event.DRAWN, round_)

    def _select(self, round_: Round, named: Sequence[str] = ()) -> None:
        hub, params = self.hub, round_.terms.params
        if not (verifiers := named or draws.draw_verifiers(hub, round_)):
            self.at(round_.clock.assignment_deadline, partial(self._give_up, round_))
            self._emit(Event.DESERTED, round_)
            return
        self._release_hands(round_)
        round_.selected, round_.selected_height = tuple(verifiers), self.height
        if round_.number == 1:
            round_.commit_deadline = self.height + params.commit_window_blocks
            round_.verify_deadline = self.height + params.collection_window_blocks
        else:
            round_.commit_deadline = round_.clock.assignment_deadline
            round_.verify_deadline = round_.commit_deadline + params.challenge_reveal_window_blocks
        for node in (hub.nodes[operator] for operator in verifiers):
            node.open_duties[round_.facts.task_id] = round_.number
            node.liabilities[round_.seat] = hub.liability(node, round_.terms.order_value)
        self.at(round_.commit_deadline, partial(self._end_commits, round_))
        self._emit(Event.SELECTED, round_)

    def _release_hands(self, round_: Round) -> None:
        for operator in round_.hands:
            self.hub.nodes[operator].hands.discard(round_.seat)

    def _give_up(self, round_: Round) -> None:
        self._release_hands(round_)
        self.close(round_, _UNAVAILABLE)

    def _end_commits(self, round_: Round) -> None:
        if round_.reveal_height:
            return
        if round_.reports_confirm_unavailability():
            round_.unavailable = True
            self.close(round_, _UNAVAILABLE)
        elif len(round_.commits) < quorum(len(round_.selected)):
            self.close(round_)
        else:
            self.begin_reveal(round_)

    def _end_rounds(self, task: Task) -> None:
        """When no round is open, and neither a challenge nor value evidence can still come."""
        if task.rounds_closed_height or not task.latest.closed_height:
            return
        if (last := max(task.challenge_close_height, task.evidence_close_height)) > self.height:
            self.at(last, partial(self._end_rounds, task))
            return
        task.rounds_closed_height = self.height
        if task.rounds[1].selected:
            self.at(self.height + task.terms.params.settle_margin_blocks, partial(self._settle, task))
        else:
            self._settle(task)

    def _settle(self, task: Task) -> None:
        task.finality_height = self.height
        settle(self.hub, task)
        self.at(self.height + task.terms.params.max_evidence_retention_blocks, partial(self._compact, task))
        for round_ in task.rounds.values():
            self._emit(Event.SETTLED, round_)

    def _compact(self, task: Task) -> None:
        task.compacted_height = self.height
        for round_ in task.rounds.values():
            self._emit(Event.PRUNED, round_)
        forgotten = self.height + task.terms.params.task_terminal_summary_retention_blocks
        self.at(forgotten, partial(self.tasks.__delitem__, task.facts.task_id))

    def _emit(self, event: Event, round_: Round) -> None:
        for watcher in self.watchers:
            watcher(event, round_)
