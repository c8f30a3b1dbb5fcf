"""Whatever is wrong with a Task is named, and found before the model runs."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from support.tasks import made_up_generation, made_up_task
from support.values import random_values
from verifier import Verifier
from verifier.devnet.commit import Worker, commit_task
from verifier.engine.interface import EngineInfo
from verifier.errors import BadInput, InvalidEvidence
from verifier.network.convert import from_message, to_message
from verifier.network.errors import Malformed
from verifier.network.proto.task_pb2 import InferReceiptV3
from verifier.protocol.bundles import Bundle
from verifier.protocol.framing import canonical_json
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.protocol.signatures import SigningKey
from verifier.protocol.worker import InferReceipt
from verifier.task.checks import TOKENS, VALUES, open_task
from verifier.task.folder import read_task, task_profile, write_task

OBJECTS = [
    "input",
    "output",
    "tokens/manifest.json",
    "tokens/generated_token_ids",
    "tokens/generation_params",
    "tokens/input_token_ids",
    "values/manifest.json",
    "values/worker_values",
]


class ModelThatMustNotRun:
    info = EngineInfo(vocab_size=320, context_length=16, batch_tokens=64, stack={})

    def submit(self, request):
        pytest.fail("the model ran")


@pytest.fixture(scope="module")
def checker(tiny_profile):
    return Verifier(tiny_profile, engine=lambda config: ModelThatMustNotRun())


@pytest.fixture
def task(checker):
    return made_up_task(checker, generated_ids=(40, 41))


def refusal(checker, task):
    with pytest.raises(InvalidEvidence) as raised:
        checker.verify(task)
    return raised.value.check


@pytest.mark.parametrize("name", OBJECTS)
def test_changing_any_byte_of_an_object_is_refused(checker, task, tmp_path, name):
    write_task(tmp_path, task, checker.model)
    original = (tmp_path / name).read_bytes()
    changed = [
        original[:at] + bytes([byte ^ 1 << at % 8]) + original[at + 1 :] for at, byte in enumerate(original)
    ]
    for data in (*changed, original[:-1], original + b"\n", b""):
        (tmp_path / name).write_bytes(data)
        assert refusal(checker, tmp_path)


@pytest.mark.parametrize(("kind", "field"), [(TOKENS, "tokens"), (VALUES, "values")])
def test_changing_an_artifact_is_refused_even_when_its_manifest_agrees(checker, task, kind, field):
    artifacts = getattr(task, field).artifacts
    for name, original in artifacts.items():
        for at, byte in enumerate(original):
            forged = artifacts | {name: original[:at] + bytes([byte ^ 1]) + original[at + 1 :]}
            bundle = Bundle.of(task.facts.worker_scope(), kind, task.facts.evidence_schema_hash, forged)
            assert refusal(checker, replace(task, **{field: bundle})) not in (
                "artifact-hash",
                "artifact-size",
            )


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"order_sequence": 1}, "task-id"),
        ({"verify_round": 3}, "round"),
        ({"model_id": b"m" * 32}, "profile-model"),
        ({"profile_version": 2}, "profile-version"),
        ({"evidence_schema_hash": b"s" * 32}, "evidence-schema"),
        ({"required_evidence_commitments": ()}, "evidence-types"),
        ({"output_size_bytes": 2**40}, "size-limit"),
        ({"infer_receipt_hash": b"r" * 32}, "infer-receipt"),
        ({"chain_id": "another-1"}, "infer-receipt"),
        ({"worker_address": SigningKey().address}, "infer-receipt"),
        ({"input_hash": b"i" * 32}, "input-hash"),
    ],
)
def test_facts_that_do_not_fit_are_named(checker, task, changes, check):
    assert refusal(checker, replace(task, facts=task.facts.replace(**changes))) == check


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"output": b"other text"}, "output-decode"),
        ({"generated_ids": [40, 320]}, "vocabulary"),
        ({"prompt_ids": [2**32 - 1]}, "vocabulary"),
        ({"prompt_ids": [1] * 11}, "context"),
        ({"max_output_tokens": 5}, "token-count"),
        ({"values": random_values(0, [40, 41, 42, 43, 44, 46], 8)}, "values-tokens"),
        ({"values": random_values(0, [40, 41, 42, 43, 44], 8)}, "values-format"),
        ({"values": random_values(0, [40, 41, 42, 43, 44, 45], 7)}, "values-format"),
        ({"values": random_values(0, [40, 41, 42, 43, 44, 45], 9)}, "values-format"),
        ({"prompt_ids": [], "generated_ids": [40]}, "values-comparable"),
    ],
)
def test_a_worker_that_commits_to_something_illegal_is_named(checker, changes, check):
    assert refusal(checker, made_up_task(checker, **changes)) == check


@pytest.mark.parametrize(("field", "check"), [("tokens", "token-manifest"), ("values", "value-manifest")])
def test_material_of_another_task_or_round_is_refused(checker, task, field, check):
    other = made_up_task(checker, generated_ids=(40, 41))
    assert refusal(checker, replace(task, **{field: getattr(other, field)})) == check
    bundle = getattr(task, field)
    for manifest in (
        canonical_json(json.loads(bundle.manifest) | {"verify_round": 2}),
        canonical_json(json.loads(bundle.manifest) | {"extra": 1}),
        json.dumps(json.loads(bundle.manifest)).encode(),
        b"[" * 60_000,
    ):
        assert refusal(checker, replace(task, **{field: replace(bundle, manifest=manifest)})) == check


def test_chunk_boundaries_are_committed(checker, task):
    assert (
        refusal(checker, replace(task, output=replace(task.output, chunk_lengths=(1, 1)))) == "output-chunks"
    )


def test_receipt_signed_by_another_key_is_refused(checker, task):
    assert (
        refusal(checker, replace(task, worker_public_key=Worker().service_key.public_key))
        == "worker-signature"
    )


@pytest.mark.parametrize("reason", FinishReason)
def test_the_finish_reason_is_recovered_from_the_commitment(checker, reason):
    task = commit_task(made_up_generation(checker.tokenizer, 8, finish_reason=reason), checker.model.profile)
    assert open_task(task, checker.model.profile)[0].finish_reason == reason


def test_an_oversized_object_is_refused_unread(checker, task, tmp_path):
    write_task(tmp_path, task, checker.model)
    with (tmp_path / "values/worker_values").open("wb") as file:
        file.truncate(1 << 40)
    assert refusal(checker, tmp_path) == "size-limit"


def test_a_folder_reads_back_whole_and_is_private(checker, task, tmp_path):
    write_task(tmp_path, task, checker.model)
    stored = tmp_path / "task.json"
    stored.write_bytes(b"\xef\xbb\xbf" + stored.read_bytes().replace(b"\n", b"\r\n"))
    assert read_task(tmp_path, checker.model.profile) == task
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {0o600}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format": "verifier-task", "version": 9}', "version 9"),
        (b"{}", "not a verifier-task"),
        (b'{"fo', "JSON"),
    ],
)
def test_a_foreign_or_newer_task_file_is_bad_input(checker, tmp_path, content, cause):
    (tmp_path / "task.json").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        checker.verify(tmp_path)


@pytest.mark.parametrize(
    ("output", "stops", "reason", "is_accepted"),
    [
        ("one", ("\n\n",), "STOP_SEQUENCE", True),
        ("one\n\ntwo", ("\n\n",), "STOP_SEQUENCE", True),
        ("", ("on", "x"), "STOP_SEQUENCE", True),
        ("on", ("\n\n",), "STOP_SEQUENCE", False),
        ("ane", ("\n\n",), "STOP_SEQUENCE", False),
        ("one", ("",), "STOP_SEQUENCE", False),
        ("one", (), "STOP_SEQUENCE", False),
        ("one", ("\n\n",), "USER_STOP", False),
    ],
)
def test_an_output_may_be_cut_only_at_the_stop_string_that_ended_it(
    checker, output, stops, reason, is_accepted
):
    task = made_up_task(
        checker,
        generated_ids=checker.tokenizer.backend.encode("one\n\ntwo").ids,
        output=output.encode(),
        finish_reason=FinishReason[reason],
        decoding=DecodingParams(stop_sequences=stops),
    )
    tokens, _ = open_task(task, checker.model.profile)
    with nullcontext() if is_accepted else pytest.raises(InvalidEvidence, match="output-decode"):
        checker.check_output(task.output, tokens)


def test_the_ticket_is_bound_by_the_receipts_hash_and_must_be_the_tasks(checker, task):
    for ticket in (None, b"t" * 32):
        output = replace(task.output, receipt=task.output.receipt.replace(dispatch_ticket_hash=ticket))
        assert refusal(checker, replace(task, output=output)) == "infer-receipt"
    facts = task.facts.replace(dispatch_ticket_hash=b"t" * 32)
    assert refusal(checker, replace(task, facts=facts)) == "infer-receipt"


@pytest.mark.parametrize("ticket", [b"", bytes(32)])
def test_a_builder_cannot_serve_a_receipt_without_a_ticket(task, ticket):
    message = to_message(task.output.receipt, InferReceiptV3)
    message.dispatch_ticket_hash = ticket
    with pytest.raises(Malformed, match="dispatch_ticket_hash"):
        from_message(message, InferReceipt)


def test_a_task_folder_keeps_the_ticket_and_the_workers_key_and_no_local_path(checker, task, tmp_path):
    write_task(tmp_path, task, checker.model)
    stored = json.loads((tmp_path / "task.json").read_bytes())
    assert stored["infer_receipt"]["dispatch_ticket_hash"] == task.facts.dispatch_ticket_hash.hex()
    assert read_task(tmp_path, checker.model.profile).worker_public_key == task.worker_public_key
    place = bytes(checker.model.model_dir)
    assert not any(place in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert task_profile(tmp_path, {}).model_dir == checker.model.model_dir
