"""Committed Tasks, as the pipeline and the daemon assess them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support.assessment import TOP_K
from support.tasks import made_up_task
from support.values import random_values
from verifier.devnet.commit import commit_task
from verifier.devnet.kinds import WorkerKind
from verifier.devnet.replay import generation_from_transcript, generation_of
from verifier.errors import BadInput
from verifier.protocol.values import Values
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Assessment
from verifier.task.checks import open_task
from verifier.task.receipt import read_receipt
from verifier.task.transcripts.transcript import Transcript


def committed(verifier, line):
    generation = generation_of(Transcript.model_validate(line), verifier.tokenizer, TOP_K)
    return commit_task(generation, verifier.model.profile)


def assess(verifier, task, *, probed=True, **changes):
    tokens, values = open_task(task, verifier.model.profile)
    given = {"worker": values, "input": task.input, "output": task.output.data, "committed": True} | changes
    worker = given["worker"] if probed else None
    request = verifier.assessed_request(
        verifier.prefill(tokens.prompt, tokens.generated), Claim.of_task(tokens, worker)
    )
    scores = request and verifier.scorer.submit(request).result()
    return verifier.assessor.assess(tokens, scores=scores, **given)


def test_an_honest_task_reaches_e4_and_its_receipt_keeps_that(tiny, calibrated, tmp_path):
    calibrated.verify(committed(calibrated, tiny.transcript())).save(tmp_path)
    assessment = read_receipt(tmp_path).assessment
    assert (assessment.grade, assessment.decision, assessment.concerns) == ("E4", "approved", [])


def test_a_task_whose_signature_was_not_checked_stays_at_e3(tiny, calibrated):
    task = replace(committed(calibrated, tiny.transcript()), worker_public_key=None)
    assert calibrated.verify(task).receipt.assessment.grade == "E3"


@pytest.mark.parametrize(
    ("kind", "failed"), [(WorkerKind.FORGED_TOKENS, "excluded"), (WorkerKind.ALTERED_PROMPT, "prompt")]
)
def test_cheats_that_the_protocol_passes_are_rejected_and_the_vote_stands(tiny, calibrated, kind, failed):
    receipt = calibrated.verify(committed(calibrated, tiny.transcript(kind=kind, tokens=64))).receipt
    assert (receipt.verdict, receipt.assessment.decision) == ("PASS", "rejected")
    assert receipt.assessment.concerns[0].id == failed


@pytest.mark.parametrize("kind", [WorkerKind.QUANTISED, WorkerKind.OTHER_MODEL, WorkerKind.FORGED_TOKENS])
def test_without_fitted_bounds_statistics_ask_for_review_and_never_reject(tiny, kind):
    task = committed(tiny.verifier, tiny.transcript(kind=kind, tokens=64))
    assert assess(tiny.verifier, task).decision == "needs_review"


def test_our_values_do_not_depend_on_the_workers(tiny, calibrated):
    line = tiny.transcript()
    other = line | {"top_ids": [list(range(300, 300 + TOP_K))] * len(line["logprobs"])}
    first, second = (calibrated.verify(committed(calibrated, x)).values.arrays() for x in (line, other))
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("absent", "grade"), [({"input": None}, "E0"), ({"output": None}, "E0"), ({"worker": None}, "E2")]
)
def test_what_was_not_served_lowers_the_grade(tiny, calibrated, absent, grade):
    assessment = assess(calibrated, committed(calibrated, tiny.transcript()), **absent)
    assert (assessment.grade, assessment.decision) == (grade, "needs_review")


@pytest.mark.parametrize(("kind", "status"), [(WorkerKind.HONEST, "pass"), (WorkerKind.QUANTISED, "fail")])
def test_values_that_come_after_scoring_are_still_compared(tiny, calibrated, kind, status):
    task = committed(calibrated, tiny.transcript(kind=kind))
    assert assess(calibrated, task, probed=False).finding("model").status == status


def test_an_output_that_is_not_the_decode_is_rejected(tiny, calibrated):
    task = committed(calibrated, tiny.transcript())
    assert assess(calibrated, task, output=task.output.data + b" ").finding("text").status == "fail"


def test_a_grammar_or_an_input_that_may_hold_one_keeps_statistics_from_rejecting(tiny, calibrated):
    line = tiny.transcript(kind=WorkerKind.FORGED_TOKENS, tokens=64)
    task = committed(calibrated, line | {"response_format": {"type": "json_object"}})
    assert assess(calibrated, task).decision == "needs_review"
    assert assess(calibrated, committed(calibrated, line), input=None).decision == "needs_review"


def test_an_input_past_the_limit_is_not_read(tiny, calibrated):
    assessment = assess(calibrated, committed(calibrated, tiny.transcript()), input=b"a " * (32 << 20))
    assert assessment.finding("prompt").status == "unchecked"


@pytest.mark.parametrize("prompt_ids", [(), (1,)])
@pytest.mark.parametrize("generated_ids", [(), (257,), (40, 41), (40, 319)])
def test_empty_and_tiny_tasks_are_assessed_and_not_approved(calibrated, prompt_ids, generated_ids):
    values = Values.all_missing(generated_ids, TOP_K)
    task = made_up_task(calibrated, prompt_ids=prompt_ids, generated_ids=generated_ids, values=values)
    assert assess(calibrated, task).decision != "approved"
    assert assess(calibrated, task, worker=random_values(0, generated_ids, TOP_K)).decision != "approved"


@given(data=st.data(), probed=st.booleans(), temperature=st.sampled_from([0.0, 1.0]))
def test_any_committed_values_give_valid_json_and_no_approval(tiny, calibrated, data, probed, temperature):
    task = committed(calibrated, tiny.transcript(tokens=4, temperature=temperature))
    _, honest = open_task(task, calibrated.model.profile)
    finite = data.draw(arrays(bool, len(honest)))
    hostile = replace(
        honest,
        logprob_fp=data.draw(arrays(np.int64, len(honest))),
        top_ids=data.draw(arrays(np.uint32, honest.top_ids.shape)),
        top_logprob_fp=data.draw(arrays(np.int64, honest.top_ids.shape)),
        finite=finite,
        missing=~finite,
    )
    with np.errstate(all="raise", under="ignore"):
        assessment = assess(calibrated, task, probed=probed, worker=hostile)
    text = json.dumps(assessment.model_dump(mode="json"), allow_nan=False)
    assert Assessment.model_validate_json(text).decision != "approved"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: "", "has no lines"),
        (lambda line: f"{json.dumps(line)}\n" * 2, "has more lines"),
        (lambda line: "{", "not one whole JSON object"),
        (lambda line: json.dumps(line | {"logprobs": None}), "commits to logprobs"),
        (lambda line: json.dumps(line | {"messages": None}), "neither messages"),
        (lambda line: json.dumps(line | {"sampling": {"temperature": 3}}), "temperature_milli"),
    ],
)
def test_a_transcript_that_cannot_be_committed_names_the_cause(tiny, tmp_path, change, cause):
    (tmp_path / "line").write_text(change(tiny.transcript()))
    with pytest.raises(BadInput, match=cause):
        generation_from_transcript(tmp_path / "line", tiny.verifier.tokenizer, TOP_K)
