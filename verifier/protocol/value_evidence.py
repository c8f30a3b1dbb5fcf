"""Value-contradiction evidence: opened leaves that prove a Worker or a Verifier contradicted itself.

It cannot prove that a logprob is wrong. The leaves are read from their bytes with Python's integers,
as the chain reads them, so these rules share no arithmetic with the code that builds our leaves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from verifier.errors import InvalidEvidence, require
from verifier.protocol.addresses import address_bytes
from verifier.protocol.comparison import Comparison, compare
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import ZERO32, frame, hash_fields, repeated, u32, u64, unframe
from verifier.protocol.messages import ResultReceipt
from verifier.protocol.metric_tree import (
    METRIC_LEAF,
    METRIC_ROOT,
    Binding,
    metric_leaf_hashes,
    metric_leaves,
    metric_root,
)
from verifier.protocol.profile import EvidenceKind, Profile
from verifier.protocol.records import Named
from verifier.protocol.trees import as_hashes, merkle_path, merkle_root, root_from_path
from verifier.protocol.values import VERIFIER_VALUE_LEAF, VERIFIER_VALUE_ROOT, Values, verifier_leaves
from verifier.protocol.worker import value_commitment
from verifier.protocol.worker_values import WORKER_VALUE_LEAF, WORKER_VALUE_ROOT, worker_leaves

MAX_POSITIONS = 64  # on the testnet; each Task freezes its own limit
_CHECK = "value-evidence"
_TREES = (
    (WORKER_VALUE_LEAF, WORKER_VALUE_ROOT),
    (VERIFIER_VALUE_LEAF, VERIFIER_VALUE_ROOT),
    (METRIC_LEAF, METRIC_ROOT),
)


class ContradictionKind(Named):
    VERIFIER_VALUE_MISMATCH = 1
    WORKER_VALUES_INVALID = 2


@dataclass(frozen=True)
class Contradiction:
    kind: ContradictionKind  # who is at fault
    position: int
    reason: str


@dataclass(frozen=True, repr=False)
class ProvedLeaf:
    leaf: bytes  # its frame, without the domain and the version
    path: tuple[bytes, ...]


@dataclass(frozen=True)
class OpenedPosition:
    position: int
    leaves: tuple[ProvedLeaf, ...]  # the Worker's; against a Verifier, also its value leaf and metric leaf


@dataclass(frozen=True)
class ValueEvidence:
    """VerifierValueEvidenceV1."""

    task_id: bytes
    verify_round: int
    target_operator_address: str
    evidence_kind: ContradictionKind
    worker_value_root: bytes
    worker_values_encoded_size_bytes: int
    positions: tuple[OpenedPosition, ...]

    def digest(self, chain_id: str) -> bytes:
        opened = []
        for item in self.positions:
            hashes = [_leaf_hash(tree, proved.leaf) for tree, proved in enumerate(item.leaves)]
            opened.append(frame(u64(item.position), *[*hashes, ZERO32, ZERO32][:3]))
        return hash_fields(
            "TRUEOPEN_VERIFIER_VALUE_EVIDENCE_V1",
            u32(1),
            chain_id.encode(),
            self.task_id,
            u32(self.verify_round),
            address_bytes(self.target_operator_address),
            u32(self.evidence_kind),
            u32(len(opened)),
            repeated(opened),
        )


@dataclass(frozen=True, repr=False)
class _ValueLeaf:
    token: int
    logprob: int
    rank: int
    top_k: bytes  # the Worker's list, or the hash of the Verifier's
    missing: bool
    finite: bool


def _leaf_hash(tree: int, leaf: bytes) -> bytes:
    return hash_fields(_TREES[tree][0], u32(1), leaf)


def _items(data: bytes, head: Sequence[bytes], sizes: Sequence[int | None]) -> list[bytes]:
    """The items that follow `head`, each of its size."""
    try:
        items = unframe(data)
    except ValueError as error:
        raise InvalidEvidence(_CHECK, f"a leaf is malformed: {error}") from None
    rest = items[len(head) :]
    require(items[: len(head)] == list(head), _CHECK, "a leaf is for another Task, operator or position")
    fits = len(rest) == len(sizes) and all(
        size in (None, len(i)) for i, size in zip(rest, sizes, strict=True)
    )
    require(fits, _CHECK, "a leaf has an item too many or too few, or one of the wrong size")
    return rest


def _signed(item: bytes) -> int:
    return int.from_bytes(item, signed=True)


def _flag(item: bytes) -> bool:
    require(item in (b"\x00", b"\x01"), _CHECK, "a leaf's flag is neither 0 nor 1")
    return item == b"\x01"


def _value_leaf(data: bytes, owner: Sequence[bytes], position: int) -> _ValueLeaf:
    token, logprob, rank, top_k, *flags = _items(data, (*owner, u32(position)), (4, 8, 4, None, 1, 1))
    return _ValueLeaf(
        int.from_bytes(token), _signed(logprob), int.from_bytes(rank), top_k, *map(_flag, flags)
    )


def _first(*rules: tuple[object, str]) -> str | None:
    return next((reason for is_broken, reason in rules if is_broken), None)


def _state_problem(leaf: _ValueLeaf, top_k: int) -> str | None:
    return _first(
        (leaf.missing and leaf.finite, "is both missing and finite"),
        (leaf.rank > top_k, f"has a rank above K = {top_k}"),
        (not leaf.finite and (leaf.logprob or leaf.rank), "is not finite, yet holds a value"),
    )


def _worker_problem(leaf: _ValueLeaf, top_k: int) -> str | None:
    count = max(0, len(leaf.top_k) - 12) // 36  # the framed count, then framed entries of 28 bytes
    entries = [_items(entry, (), (4, 8)) for entry in _items(leaf.top_k, [u32(count)], [28] * count)]
    tokens, logprobs = [int.from_bytes(entry[0]) for entry in entries], [_signed(e[1]) for e in entries]
    rank = tokens.index(leaf.token) + 1 if leaf.token in tokens else 0
    return _state_problem(leaf, top_k) or _first(
        (count != (top_k if leaf.finite else 0), f"lists {count} tokens"),
        (len(set(tokens)) < count, "lists a token twice"),
        (any(first < second for first, second in pairwise(logprobs)), "lists logprobs out of order"),
        (rank != leaf.rank, "has a rank that is not the emitted token's place in its list"),
        (rank and logprobs[rank - 1] != leaf.logprob, "lists the emitted token with another logprob"),
    )


def _verifier_problem(
    worker: _ValueLeaf, own: _ValueLeaf, metric: Sequence[bytes], profile: Profile
) -> str | None:
    top_k, ranked = profile.required_top_k, profile.metrics.compare_rank_delta
    token, _, *numbers, _, _, missing, finite, _ = metric
    stated = [int.from_bytes(item, signed=place in (0, 1, 5)) for place, item in enumerate(numbers)]
    ranks = worker.rank * ranked, own.rank * ranked
    delta = (ranks[1] or top_k + 1) - (ranks[0] or top_k + 1)
    due = [worker.logprob, own.logprob, abs(worker.logprob - own.logprob), *ranks, delta]
    if problem := _state_problem(own, top_k):
        return f"its value leaf {problem}"
    return _first(
        (_flag(missing) and _flag(finite), "its metric leaf is both missing and finite"),
        (int.from_bytes(token) != own.token, "its value leaf and its metric leaf name different tokens"),
        (
            _flag(finite) and stated != due,
            "its metric leaf's numbers do not follow from the two value leaves",
        ),
        (not _flag(finite) and any(stated), "its metric leaf is not finite, yet holds a number"),
    )


def _contradiction(
    facts: TaskFacts, profile: Profile, reveal: ResultReceipt | None, position: int, leaves: Sequence[bytes]
) -> Contradiction | None:
    """An invalid Worker leaf wins: it faults the Worker alone."""
    worker = _value_leaf(leaves[0], facts.worker_scope().worker_items(), position)
    verifier_problem = None
    if reveal:
        own = _value_leaf(
            leaves[1], facts.verifier_scope(reveal.verifier_operator_address).round_items(), position
        )
        head = *Binding.of(facts, profile).leaf_items(), u32(position)
        metric = _items(leaves[2], head, (4, 4, 8, 8, 8, 4, 4, 8, None, None, 1, 1, 32))
        require(
            [*metric[:2], metric[-1]]
            == [u32(worker.token), u32(profile.required_top_k), reveal.verifier_value_root],
            _CHECK,
            "a metric leaf is not for the Worker's token, the Profile's K and the revealed value root",
        )
        verifier_problem = _verifier_problem(worker, own, metric, profile)
    if problem := _worker_problem(worker, profile.required_top_k):
        return Contradiction(ContradictionKind.WORKER_VALUES_INVALID, position, f"its leaf {problem}")
    if verifier_problem:
        return Contradiction(ContradictionKind.VERIFIER_VALUE_MISMATCH, position, verifier_problem)
    return None


def _roots(facts: TaskFacts, worker_root: bytes, size: int, reveal: ResultReceipt | None) -> list[bytes]:
    committed = facts.commitment(EvidenceKind.WORKER_VALUE_OPENING)
    opened = value_commitment(facts.worker_scope(), facts.evidence_schema_hash, worker_root, size)
    is_committed = (opened, size) == (committed.evidence_hash_or_root, committed.encoded_size_bytes)
    require(is_committed, _CHECK, "the Worker's value root does not open its commitment")
    return [worker_root, reveal.verifier_value_root, reveal.metric_root] if reveal else [worker_root]


def judge_evidence(
    evidence: ValueEvidence,
    facts: TaskFacts,
    profile: Profile,
    reveal: ResultReceipt | None = None,
    max_positions: int = MAX_POSITIONS,
) -> list[Contradiction]:
    """What the chain would find, or InvalidEvidence. `reveal` is the target's, if that is a Verifier.

    The caller checks what needs the chain's state: the window, and the positions already stored.
    """
    against_worker = evidence.evidence_kind == ContradictionKind.WORKER_VALUES_INVALID
    reveal = None if against_worker else reveal
    target = facts.worker_address if against_worker else reveal and reveal.verifier_operator_address
    require(target == evidence.target_operator_address, _CHECK, "the target committed to no such leaves")
    is_ours = (evidence.task_id, evidence.verify_round) == (facts.task_id, facts.verify_round)
    require(is_ours, _CHECK, "it is for another Task or round")
    places, count = [opened.position for opened in evidence.positions], facts.generated_token_count
    require(len(places) <= max_positions, _CHECK, f"it opens more than {max_positions} positions")
    require(places == sorted(set(places)), _CHECK, "its positions do not ascend")
    roots = _roots(facts, evidence.worker_value_root, evidence.worker_values_encoded_size_bytes, reveal)
    found = []
    for opened in evidence.positions:
        reached = [
            root_from_path(_TREES[tree][1], _leaf_hash(tree, item.leaf), opened.position, count, item.path)
            for tree, item in enumerate(opened.leaves[: len(_TREES)])
        ]
        require(reached == roots, _CHECK, f"position {opened.position} is not proved against the roots")
        found.append(_contradiction(facts, profile, reveal, opened.position, [i.leaf for i in opened.leaves]))
    require(any(found), _CHECK, "no position shows a contradiction")
    return [contradiction for contradiction in found if contradiction]


@dataclass(frozen=True, repr=False)
class CommittedLeaves:
    """Every leaf behind a Worker's receipt, and behind one Verifier's reveal if there is one."""

    facts: TaskFacts
    profile: Profile
    reveal: ResultReceipt | None
    trees: tuple[list[bytes], ...]

    @classmethod
    def of_worker(cls, facts: TaskFacts, profile: Profile, worker: Values) -> "CommittedLeaves":
        return cls(facts, profile, None, (worker_leaves(facts.worker_scope(), worker),))

    @classmethod
    def of_reveal(
        cls,
        facts: TaskFacts,
        profile: Profile,
        worker: Values,
        reveal: ResultReceipt,
        own: Values,
        comparison: Comparison | None = None,
    ) -> "CommittedLeaves":
        """`own` holds the Verifier's values. By default its metric leaves are taken to be this node's."""
        binding, value_root = Binding.of(facts, profile), reveal.verifier_value_root
        if comparison is None:
            nothing = compare(None, own, profile.metrics)
            is_last_resort = (
                metric_root(metric_leaf_hashes(binding, nothing, value_root)) == reveal.metric_root
            )
            comparison = nothing if is_last_resort else compare(worker, own, profile.metrics)
        trees = (
            worker_leaves(facts.worker_scope(), worker),
            verifier_leaves(facts.verifier_scope(reveal.verifier_operator_address), own),
            metric_leaves(binding, comparison, value_root),
        )
        return cls(facts, profile, reveal, trees)

    def _hashes(self, tree: int) -> list[bytes]:
        return [_leaf_hash(tree, leaf) for leaf in self.trees[tree]]

    def _worker_opening(self) -> tuple[bytes, int]:
        return merkle_root(WORKER_VALUE_ROOT, as_hashes(self._hashes(0))), 4 + sum(map(len, self.trees[0]))

    def contradictions(self) -> list[Contradiction]:
        """All that anyone could prove. Raises InvalidEvidence if these are not the committed leaves."""
        roots = [merkle_root(_TREES[t][1], as_hashes(self._hashes(t))) for t in range(len(self.trees))]
        is_revealed = roots == _roots(self.facts, *self._worker_opening(), self.reveal)
        require(is_revealed, _CHECK, "these are not the leaves under the revealed roots")
        found = (
            _contradiction(self.facts, self.profile, self.reveal, position, leaves)
            for position, leaves in enumerate(zip(*self.trees, strict=True))
        )
        return [contradiction for contradiction in found if contradiction]

    def evidence(self, positions: Sequence[int]) -> ValueEvidence:
        hashes = [as_hashes(self._hashes(tree)) for tree in range(len(self.trees))]

        def prove(tree: int, position: int) -> ProvedLeaf:
            path = merkle_path(_TREES[tree][1], hashes[tree], position)
            return ProvedLeaf(self.trees[tree][position], tuple(path))

        kind = (
            ContradictionKind.VERIFIER_VALUE_MISMATCH
            if self.reveal
            else ContradictionKind.WORKER_VALUES_INVALID
        )
        return ValueEvidence(
            self.facts.task_id,
            self.facts.verify_round,
            self.reveal.verifier_operator_address if self.reveal else self.facts.worker_address,
            kind,
            *self._worker_opening(),
            tuple(OpenedPosition(p, tuple(prove(t, p) for t in range(len(hashes)))) for p in positions),
        )
