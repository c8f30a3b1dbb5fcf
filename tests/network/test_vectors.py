"""Every case of TrueOpen's transport vectors, through the product's own code."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import httpx
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from support.network import call_mock
from support.shared import vectors
from verifier.network import proto
from verifier.network.builders import objects
from verifier.network.builders.objects import ByteRange, ObjectRef, RequestAuth, StorageConfirmation
from verifier.network.chain.transactions import SupportConfirmation, sign_transaction, transaction_digest
from verifier.network.convert import decode, from_message, to_message
from verifier.network.errors import BuilderError
from verifier.network.identity import registration_digest
from verifier.network.proto import cosmos_pb2, dispatch_pb2, hub_pb2, nexus_pb2, task_pb2
from verifier.protocol.dispatch import AssignmentNotice, OpenVerify, ResultNotice, StreamBinding
from verifier.protocol.messages import Handraise
from verifier.protocol.signatures import SigningKey

raw = bytes.fromhex


def through_protobuf(record, kind, **context):
    encoded = to_message(record, kind).SerializeToString()
    assert from_message(decode(encoded, kind), type(record), **context) == record
    return {"protobuf": encoded}


def signed(record_type, kind):
    def run(private_key=None, **fields):
        record, found = record_type(**fields), {}
        if private_key:
            key = SigningKey(raw(private_key))
            record = record.signed_with(key)
            found = {"public_key": key.public_key, "signature": record.service_signature}
        return found | {"digest": record.signing_digest()} | through_protobuf(record, kind)

    return run


def finalize_body(verify_round, verifier_operator, **hashes):
    *ids, signing, signature = map(raw, hashes.values())
    return {"digest": objects.finalize_body(*ids, verify_round, verifier_operator, signing, signature)}


def transaction(private_key, type_url, message_field_1, fee_denom, fee_amount, **fields):
    key = SigningKey(raw(private_key))
    value = hub_pb2.Amount(atomic_units=message_field_1).SerializeToString()  # any message of one string
    message = cosmos_pb2.Any(type_url=type_url, value=value)
    encoded = sign_transaction(key, [message], fee=int(fee_amount), denom=fee_denom, **fields)
    parts = cosmos_pb2.TxRaw.FromString(encoded)
    return {
        "address": key.address,
        "body_bytes": parts.body_bytes,
        "auth_info_bytes": parts.auth_info_bytes,
        "digest": transaction_digest(parts, fields["chain_id"], fields["account_number"]),
        "signature": parts.signatures[0],
        "protobuf": encoded,
    }


def support_confirmation(public_key, **fields):
    record = SupportConfirmation(**fields)
    context = {name: fields[name] for name in ("chain_id", "epoch_index")}
    found = {"digest": record.signing_digest(), "signature_valid": record.is_signed_by(raw(public_key))}
    return found | through_protobuf(record, hub_pb2.ModelSupportConfirmationV1, **context)


OPERATIONS = {
    "metadata_body": lambda object_ref: {"digest": objects.metadata_body(ObjectRef(**object_ref))},
    "fetch_body": lambda object_ref, range: {
        "digest": objects.fetch_body(ObjectRef(**object_ref), range and ByteRange(**range))
    },
    "upload_body": lambda object_ref, **rest: {
        "digest": objects.upload_body(ObjectRef(**object_ref), **rest)
    },
    "finalize_verifier_body": finalize_body,
    "request_auth": signed(RequestAuth, nexus_pb2.TaskDataRequestAuthV1),
    "storage_confirmation": signed(StorageConfirmation, nexus_pb2.BuilderStorageConfirmationV1),
    "verifier_handraise": signed(Handraise, task_pb2.VerifierHandraiseV1),
    "transaction": transaction,
    "support_confirmation": support_confirmation,
    "service_registration": lambda chain_id, operator_address, service_pubkey, **_: {
        "digest": registration_digest(chain_id, operator_address, raw(service_pubkey))
    },
}


OF_AN_OLDER_WIRE = {"bus_envelope", "open_verify", "nkey", "nats_user_binding"}


def cases(name, is_wanted):
    wanted = [case for case in vectors(name)["cases"] if is_wanted(case["op"])]
    return pytest.mark.parametrize("case", wanted, ids=lambda case: case["name"])


@cases("transport", lambda op: op not in OF_AN_OLDER_WIRE)
def test_transport_vector_is_reproduced(case):
    found = OPERATIONS[case["op"]](**case["inputs"])
    spelled = {name: value.hex() if isinstance(value, bytes) else value for name, value in found.items()}
    assert {name: spelled[name] for name in case["expected"]} == case["expected"]


def handraise(verifier_address, candidate_pool_snapshot_id, slot, slot_version, **fields):
    place = {
        "candidate_pool_snapshot_id": candidate_pool_snapshot_id,
        "slot": slot,
        "slot_version": slot_version,
    }
    return Handraise(member=place | {"operator_address": verifier_address}, **fields)


STREAM_MESSAGES = {
    "stream_binding": (StreamBinding, dispatch_pb2.DispatchStreamBindingV1),
    "open_verify": (
        lambda worker_address, **fields: OpenVerify(worker_operator_address=worker_address, **fields),
        dispatch_pb2.OpenVerifyV1,
    ),
    "verifier_handraise": (handraise, task_pb2.VerifierHandraiseV1),
    "assignment_notice": (AssignmentNotice, dispatch_pb2.VerifierAssignmentNotifyV1),
    "result_notice": (
        lambda verifier_address, **fields: ResultNotice(operator_address=verifier_address, **fields),
        dispatch_pb2.VerifyResultSubmittedNoticeV1,
    ),
}


@cases("phase1", lambda op: op.rpartition("_")[0] in STREAM_MESSAGES)
def test_stream_vector_is_reproduced(case):
    name, _, wanted = case["op"].rpartition("_")
    (build, kind), inputs = STREAM_MESSAGES[name], dict(case["inputs"])
    record = build(service_signature=inputs.pop("signature_hex", ""), **inputs)
    found = {"digest": record.signing_digest(), "bytes": through_protobuf(record, kind)["protobuf"]}
    assert found[wanted].hex() == case["expected"]


def test_support_relay_sends_and_accepts_the_vectors_bytes():
    by_op = {case["op"]: case for case in vectors("phase1")["cases"]}
    request, response = by_op["support_request_bytes"], by_op["support_response_bytes"]
    signature = request["inputs"]["signature_hex"]
    confirmation = SupportConfirmation(
        **by_op["support_confirmation_digest"]["inputs"], service_signature=signature
    )
    sent = []

    def answer(http_request):
        sent.append((http_request.url.path, http_request.content.hex()))
        return httpx.Response(200, content=raw(response["expected"]))

    call_mock(answer, lambda ingress: ingress.confirm_support(confirmation))
    assert sent == [("/nexus.v1.IngressAPI/SubmitModelSupportConfirmation", request["expected"])]
    with pytest.raises(BuilderError, match="another confirmation"):
        call_mock(answer, lambda ingress: ingress.confirm_support(confirmation.replace(epoch_index=1)))


def test_generated_code_matches_the_proto_files(tmp_path):
    folder = Path(proto.__file__).parent
    root, sources = folder.parents[2], sorted(folder.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path / 'set'}", *sources]
    subprocess.run(command, check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert len(compiled) == len(sources) > 0
    for file in compiled:
        for message in file.message_type:
            for field in [*message.field, *(field for inner in message.nested_type for field in inner.field)]:
                field.ClearField("json_name")
        module = import_module(f"{proto.__name__}.{Path(file.name).stem}_pb2")
        assert FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) == file
