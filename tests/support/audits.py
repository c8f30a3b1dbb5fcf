"""Receipts to audit, made from values that come from no model."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from support.tasks import made_up_generation
from support.values import random_values
from verifier.audit.evidence import Sources
from verifier.audit.run import audit
from verifier.devnet.commit import commit_task
from verifier.devnet.tiny import write_tiny_model
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.addresses import address_text
from verifier.protocol.messages import VerifyCommit
from verifier.protocol.result import build_result
from verifier.protocol.values import verifier_value_root
from verifier.task.folder import write_task
from verifier.task.receipt import Milestone, Receipt, Signatures, write_receipt

SALT = bytes(range(32))
PROMPT = "a secret prompt"
NOT_SERVED = "no Builder served the Worker's values"


def noisy(values, scale, seed=1):
    """The same lists, with logprobs off by about `scale` millionths."""
    noise = np.random.default_rng(seed).normal(0, scale, len(values)).astype(np.int64) * values.finite
    return replace(values, logprob_fp=values.logprob_fp + noise)


def make_receipt(model, facts, ours, worker, operator=None, expiries=(100, 100), stack=None):
    """Signed if there is an operator, else a placeholder."""
    address = operator.address if operator else address_text(bytes(20))
    root = verifier_value_root(facts.verifier_scope(address), ours)
    result = build_result(facts, model.profile, address, ours, root, worker)
    timeline = (Milestone(step="scored", time=datetime.now(UTC), height=7),)
    receipt = Receipt.of(
        facts,
        model,
        result,
        SALT,
        placeholder=not operator,
        stack=stack or {"device": "none"},
        timeline=timeline,
    )
    receipt = receipt.replace(uncompared=None if worker is not None else NOT_SERVED)
    if not operator:
        return receipt
    key = operator.service_key
    commit = VerifyCommit(
        chain_id=facts.chain_id,
        task_id=facts.task_id,
        verify_round=facts.verify_round,
        verifier_operator_address=address,
        service_authorization_nonce=1,
        expiry_height=expiries[0],
        commit_hash=receipt.commit_hash,
    )
    reveal = result.reveal(SALT, 1, expiries[1])
    signed = {"commit": commit.signed_with(key), "reveal": reveal.signed_with(key)}
    return receipt.replace(signatures=Signatures(service_public_key=key.public_key, **signed))


@dataclass
class Case:
    folder: Path
    task_dir: Path
    task: object
    receipt: Receipt
    ours: object
    worker: object

    def save(self, folder, receipt=None):
        write_receipt(folder, receipt or self.receipt, self.ours, self.worker)
        return folder

    def json(self):
        return json.loads((self.folder / "receipt.json").read_text())

    def audit(self, folder=None, chain=(), **options):
        return audit(folder or self.folder, Sources(self.task_dir, chain=tuple(chain)), **options)


class Bench:
    """The tiny model, and Tasks with their receipts beside it."""

    def __init__(self, folder):
        self.folder, self._count = folder, 0
        self.model = write_tiny_model(folder / "model")
        self.model.save(folder / "profile")
        self.tokenizer = Tokenizer(folder / "model", self.model.manifest.output_decoding)

    def encode(self, text):
        return self.tokenizer.backend.encode(text).ids

    def case(self, text="A private answer.", operator=None, blank=0.0, ours=None, compared=True, **changes):
        """`ours` makes the Verifier's values from the Worker's. `changes` are to the Worker's generation."""
        self._count += 1
        ids, profile = self.encode(text), self.model.profile
        worker = changes.pop("values", None) or random_values(0, ids, profile.required_top_k, blank=blank)
        generation = made_up_generation(
            self.tokenizer, profile.required_top_k, self.encode(PROMPT), ids, values=worker, **changes
        )
        task, folder = commit_task(generation, profile), self.folder / str(self._count)
        values = ours(worker) if ours else noisy(worker, 30_000)
        worker = worker if compared else None
        receipt = make_receipt(self.model, task.facts, values, worker, operator)
        case = Case(folder / "receipt", folder / "task", task, receipt, values, worker)
        case.save(case.folder)
        write_task(case.task_dir, task, self.model)
        return case


def having(dossier, status):
    return {check.id: check for check in dossier.checks if check.status == status}


def scalars(document, path=()):
    """The path of every number, string and flag in a JSON document."""
    if not isinstance(document, dict | list):
        return [] if document is None else [path]
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return [found for key, value in items for found in scalars(value, (*path, key))]


def altered(document, path, number=0):
    """A copy with another well-formed value at the path."""
    parent = copy = json.loads(json.dumps(document))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = _other(parent[path[-1]], number)
    return copy


def _other(value, number):
    swaps = {"PASS": "REJECT", "REJECT": "PASS", "INCONCLUSIVE": "PASS", "SAMPLED": "DETERMINISTIC"}
    swaps |= {"DETERMINISTIC": "SAMPLED", "WORKER_VALUE_OPENING": "VERIFIER_VALUE_OPENING"}
    swaps |= {"WORKER_TOKEN_OPENING": "SETTLEMENT_ROOT_OPENING"}
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value ^ (1 << number % 32)
    if value in swaps:
        return swaps[value]
    if value.startswith("trueopen1"):
        return address_text((number + 1).to_bytes(20))
    if len(value) >= 64:
        place = len(value) - 1 - number % 64
        return value[:place] + f"{int(value[place], 16) ^ 1:x}" + value[place + 1 :]
    return value + "x"
