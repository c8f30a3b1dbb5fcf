"""Every case of TrueOpen's transport vectors, through the product's own code."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from support.shared import vectors
from verifier.network import proto
from verifier.network.builders import objects
from verifier.network.builders.objects import ByteRange, ObjectRef, RequestAuth, StorageConfirmation
from verifier.network.chain.transactions import SupportConfirmation, sign_transaction, transaction_digest
from verifier.network.convert import decode, from_message, to_message
from verifier.network.envelope import Envelope, OpenVerify, payload_digest
from verifier.network.identity import registration_digest
from verifier.network.login import NatsUser, NatsUserBinding, nkey_text
from verifier.network.proto import bus_pb2, cosmos_pb2, hub_pb2, nexus_pb2, task_pb2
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
        if record_type is NatsUserBinding:
            found["token"] = record.token()
        return found | {"digest": record.signing_digest()} | through_protobuf(record, kind)

    return run


def finalize_body(verify_round, verifier_operator, **hashes):
    *ids, signing, signature = map(raw, hashes.values())
    return {"digest": objects.finalize_body(*ids, verify_round, verifier_operator, signing, signature)}


def envelope(**fields):
    digest = payload_digest(raw(fields["payload"]))
    return {"payload_digest": digest} | signed(Envelope, bus_pb2.BusEnvelopeV1)(
        payload_digest=digest, **fields
    )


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
    "bus_envelope": envelope,
    "open_verify": lambda **fields: through_protobuf(OpenVerify(**fields), bus_pb2.OpenVerifyV1),
    "nkey": lambda seed: {
        "seed_text": nkey_text(b"\x95\x00", raw(seed)),
        "public_text": NatsUser(raw(seed)).public_text,
    },
    "nats_user_binding": signed(NatsUserBinding, bus_pb2.NatsUserBindingV1),
    "transaction": transaction,
    "support_confirmation": support_confirmation,
    "service_registration": lambda chain_id, operator_address, service_pubkey, **_: {
        "digest": registration_digest(chain_id, operator_address, raw(service_pubkey))
    },
}


@pytest.mark.parametrize("case", vectors("transport")["cases"], ids=lambda case: case["name"])
def test_transport_vector_is_reproduced(case):
    found = OPERATIONS[case["op"]](**case["inputs"])
    spelled = {name: value.hex() if isinstance(value, bytes) else value for name, value in found.items()}
    assert {name: spelled[name] for name in case["expected"]} == case["expected"]


def test_generated_code_matches_the_proto_files(tmp_path):
    folder = Path(proto.__file__).parent
    root, sources = folder.parents[2], sorted(folder.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path / 'set'}", *sources]
    subprocess.run(command, check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    assert len(compiled) == len(sources) == 5
    for file in compiled:
        for message in file.message_type:
            for field in [*message.field, *(field for inner in message.nested_type for field in inner.field)]:
                field.ClearField("json_name")
        module = import_module(f"{proto.__name__}.{Path(file.name).stem}_pb2")
        assert FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) == file
