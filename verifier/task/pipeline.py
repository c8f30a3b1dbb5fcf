"""Verify Tasks offline: check, score, compare, and write down the result. This is the Python API."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from verifier.engine.interface import (
    EngineConfig,
    Fp8Scales,
    Ids,
    Request,
    Scorer,
    Scores,
    Weightless,
    score_in_order,
)
from verifier.engine.remote.replica import local_engine
from verifier.engine.sizes import parse_size
from verifier.errors import BadInput, EngineFault, InvalidEvidence, VerifierError
from verifier.models.folder import verified_folder
from verifier.models.profiles import ModelProfile, load_profile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.addresses import address_text
from verifier.protocol.result import build_result
from verifier.protocol.values import Values, verifier_value_root
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.claim import Claim
from verifier.task.checks import check_decode, open_task
from verifier.task.data import Output, TaskData, Tokens
from verifier.task.folder import read_task
from verifier.task.receipt import Milestone, Receipt, write_receipt
from verifier.task.scoring import Prefill

if TYPE_CHECKING:
    from verifier.task.transcripts.check import Checked

PLACEHOLDER_VERIFIER = address_text(bytes(20))
TaskSource = TaskData | Path | str


@dataclass(frozen=True, repr=False)
class Verified:
    receipt: Receipt
    values: Values
    worker_values: Values

    def save(self, folder: Path | str) -> None:
        write_receipt(Path(folder), self.receipt, self.values, self.worker_values)


@dataclass(frozen=True, repr=False)
class _Checked:
    task: TaskData
    tokens: Tokens
    worker_values: Values
    prefill: Prefill
    time: datetime


class Verifier:
    """One Profile's model. Its files are hashed, and it is loaded, when a Task first needs it."""

    def __init__(
        self,
        profile: ModelProfile | Path | str,
        *,
        model_dir: Path | str | None = None,
        device: str | None = None,
        weight_memory: int | str | None = None,
        fp8_scales: Fp8Scales = "stored",
        engine: Callable[[EngineConfig], Scorer] = local_engine,
    ) -> None:
        self.model = profile if isinstance(profile, ModelProfile) else load_profile(profile)
        self._model_dir = Path(model_dir) if model_dir else None
        self._device = device
        self._weight_memory = None if weight_memory is None else parse_size(weight_memory)
        self._fp8_scales = fp8_scales
        self._engine = engine

    @cached_property
    def folder(self) -> Path:
        return verified_folder(
            self.model, self._model_dir, with_weights=not isinstance(self._engine, Weightless)
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.model.manifest.output_decoding)

    @cached_property
    def assessor(self) -> Assessor:
        return Assessor(self.tokenizer, self.model)

    @cached_property
    def scorer(self) -> Scorer:
        config = EngineConfig(
            self.folder, self._device, weight_memory=self._weight_memory, fp8_scales=self._fp8_scales
        )
        return self._engine(config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if scorer := self.__dict__.pop("scorer", None):
            scorer.close()

    def prefill(self, prompt: Ids, generated: Ids) -> Prefill:
        """Loads the model. Raises InvalidEvidence if it cannot score these ids."""
        return Prefill.of(prompt, generated, self.model.profile.required_top_k, self.scorer.info)

    def score(self, prefill: Prefill) -> Values:
        """Our values alone, with nothing for the assessment. Raises EngineFault."""
        return prefill.values(self.scorer.submit(prefill.request).result() if prefill.request else None)

    def assessed_request(self, prefill: Prefill, claim: Claim) -> Request | None:
        """The prefill's request, asking also for what the assessment needs. That changes no value."""
        return self.assessor.claim_request(prefill.request, claim, self.scorer.info.vocab_size)

    def check_output(self, output: Output, tokens: Tokens) -> None:
        """Raises InvalidEvidence if the output is not the decode of the tokens, which can still be scored."""
        check_decode(output, self.tokenizer.output_text(tokens.generated), tokens.stop_strings)

    def verify(self, task: TaskSource) -> Verified:
        """Raises InvalidEvidence, before the model runs, if the Task fails a check."""
        (outcome,) = self.verify_many([task])
        if isinstance(outcome, VerifierError):
            raise outcome
        return outcome

    def verify_many(self, tasks: Iterable[TaskSource]) -> Iterator[Verified | VerifierError]:
        """One outcome for each Task, in order. Tasks share batches, and one that fails stops no other."""
        for checked, future in score_in_order(lambda: self.scorer, map(self._check, tasks)):
            if isinstance(checked, VerifierError):
                yield checked
                continue
            try:
                yield self._conclude(checked, future.result() if future else None)
            except EngineFault as fault:
                yield fault

    def check(self, answers: Path | str | dict[str, Any] | Iterable[object]) -> "Checked":
        """Judge a provider's saved answers: a file, one line, or many. They may hold an SDK's own objects."""
        from verifier.task.transcripts.check import Checked  # it is built on this class

        return Checked.of(self, answers)

    def _check(self, source: TaskSource) -> tuple[_Checked | VerifierError, Request | None]:
        profile = self.model.profile
        try:
            task = source if isinstance(source, TaskData) else read_task(Path(source), profile)
            tokens, worker_values = open_task(task, profile)
        except (InvalidEvidence, BadInput) as refusal:
            return refusal, None
        # A problem with the model's own files is no Task's fault, so it is raised from here.
        _ = self.tokenizer, self.scorer
        try:
            self.check_output(task.output, tokens)
            prefill = self.prefill(tokens.prompt, tokens.generated)
        except InvalidEvidence as refusal:
            return refusal, None
        request = self.assessed_request(prefill, Claim.of_task(tokens, worker_values))
        return _Checked(task, tokens, worker_values, prefill, datetime.now(UTC)), request

    def _conclude(self, checked: _Checked, scores: Scores | None) -> Verified:
        facts, profile, worker_values = checked.task.facts, self.model.profile, checked.worker_values
        ours = checked.prefill.values(scores)
        root = verifier_value_root(facts.verifier_scope(PLACEHOLDER_VERIFIER), ours)
        result = build_result(facts, profile, PLACEHOLDER_VERIFIER, ours, root, worker_values)
        task = checked.task
        is_signed = bool(task.output.receipt and task.worker_public_key)  # `open_task` checked the signature
        assessment = self.assessor.assess(
            checked.tokens,
            worker_values,
            scores,
            input=task.input,
            output=task.output.data,
            committed=is_signed,
        )
        receipt = Receipt.of(
            facts,
            self.model,
            result,
            salt=secrets.token_bytes(32),
            placeholder=True,
            assessment=assessment,
            stack=self.scorer.info.stack,
            timeline=(
                Milestone(step="checked", time=checked.time),
                Milestone(step="verified", time=datetime.now(UTC)),
            ),
        )
        return Verified(receipt, ours, worker_values)
