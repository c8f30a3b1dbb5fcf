"""Vectors of our own for the Builders' messages, taken while the code matched TrueOpen's.

They need no outside file, and no two fields hold the same value, so that two which change places show.
"""

import pytest

from verifier.network.builders.objects import ByteRange, ObjectRef, RequestAuth, fetch_body
from verifier.network.convert import to_message
from verifier.network.proto import dispatch_pb2, nexus_pb2
from verifier.protocol.addresses import address_text
from verifier.protocol.dispatch import AssignmentNotice, OpenVerify, ResultNotice, StreamBinding
from verifier.protocol.framing import digest

A, B, C = (address_text(bytes([number]) * 20) for number in (1, 2, 3))
H = [bytes([number]) * 32 for number in range(10, 20)]
TASK = {"task_id": H[0], "task_hash": H[1], "verify_round": 2}
SIGNER = {"chain_id": "pinned", "builder_address": A, "service_authorization_nonce": 3}
REF = ObjectRef(
    **TASK, session_id=H[2], object_kind=4, content_hash=H[3], producer_operator=B, evidence_kind=1
)
MESSAGES = {
    "DispatchStreamBindingV1": StreamBinding(
        chain_id="pinned",
        builder_operator=A,
        cortex_operator=B,
        service_authorization_nonce=4,
        stream_nonce=H[0],
    ),
    "OpenVerifyV1": OpenVerify(
        **TASK,
        model_id=H[2],
        profile_version=5,
        infer_receipt_hash=H[3],
        output_hash=H[4],
        worker_operator_address=C,
        binding=SIGNER,
    ),
    "VerifierAssignmentNotifyV1": AssignmentNotice(
        **TASK,
        verifiers=[{"operator_address": B, "slot": 6, "slot_version": 7}, {"operator_address": C}],
        output_hash=H[4],
        open_verify_height=8,
        commit_deadline_height=9,
        reveal_deadline_height=10,
        verify_deadline_height=11,
        binding=SIGNER,
    ),
    "VerifyResultSubmittedNoticeV1": ResultNotice(
        **TASK, commit_key=H[5], operator_address=B, service_authorization_nonce=4
    ),
    "TaskDataRequestAuthV1": RequestAuth(
        chain_id="pinned",
        builder_operator_address=A,
        rpc_method="/nexus.v1.IngressAPI/FetchTaskData",
        body_digest=fetch_body(REF, ByteRange(offset=12, length=13)),
        requester_address=B,
        service_authorization_nonce=4,
        request_nonce=H[6],
        expiry_height=14,
    ),
}
# The first bytes of the signing digest, and of the protobuf's SHA-256.
PINNED = {
    "DispatchStreamBindingV1": ("eafaf86f20642bdf4e4dffb6", "17329e4126d46873648a5e03"),
    "OpenVerifyV1": ("4720f9fd921b4689d950f2af", "9159e843b5821308cc2bcd63"),
    "VerifierAssignmentNotifyV1": ("2a6949056a40af39135e6f7a", "23a7ee3e0fb1cc0ca41d1b8e"),
    "VerifyResultSubmittedNoticeV1": ("927b858c3e1471a5b7f022e0", "05a06166b3de22bb973737e3"),
    "TaskDataRequestAuthV1": ("c4a33cc4a656aab980651b82", "cd800374d56dd0ee7779a73c"),
}


def fingerprints(name):
    kind = getattr(dispatch_pb2, name, None) or getattr(nexus_pb2, name)
    encoded = to_message(MESSAGES[name], kind).SerializeToString()
    return MESSAGES[name].signing_digest()[:12].hex(), digest(encoded)[:12].hex()


@pytest.mark.parametrize("name", MESSAGES)
def test_digest_and_bytes_are_as_pinned(name):
    assert fingerprints(name) == PINNED[name]
