"""Our messages, byte for byte. The devnet shares our schemas, so it cannot see a wrong field number.

The numbers here are those of TrueOpen's wire and of the Cosmos SDK's bank module.
"""

import json

import pytest

from verifier.network.chain import transactions as ours
from verifier.network.keystore import RotationProof
from verifier.stored import parse_document


def wire(*fields):
    """Pairs of a field's number and its value: short bytes, or a number below 128."""
    return b"".join(
        bytes([number << 3, value])
        if isinstance(value, int)
        else bytes([number << 3 | 2, len(value)]) + value
        for number, value in fields
    )


SEVEN = wire((1, b"7"))  # an Amount
CASES = [
    (
        ours.register_message("op", b"key", b"proof", 7),
        "hub.v1.MsgStakeService",
        [(1, wire((1, wire((1, b"key"), (2, b"proof"), (3, SEVEN))))), (2, b"op")],
    ),
    (ours.top_up_message("op", 7), "hub.v1.MsgStakeService", [(1, wire((2, wire((1, SEVEN))))), (2, b"op")]),
    (ours.declare_message("op", b"id"), "hub.v1.MsgDeclareModelSupport", [(1, b"op"), (2, b"id"), (5, 1)]),
    (ours.unbond_message("op", 7), "hub.v1.MsgBeginServiceUnstake", [(1, SEVEN), (2, b"op")]),
    (ours.withdraw_message("op"), "hub.v1.MsgWithdrawServiceUnbonded", [(1, wire((2, b""))), (2, b"op")]),
    (
        ours.rotate_message("op", b"key", b"proof", 9),
        "hub.v1.MsgRotateServiceKey",
        [(1, 1), (2, b"key"), (3, 9), (4, b"proof"), (5, b"op")],
    ),
    (
        ours.revoke_message("op", 9, ours.Revocation.OPERATOR_SHUTDOWN),
        "hub.v1.MsgRevokeServiceKey",
        [(1, 1), (2, 9), (3, 2), (4, b"op")],
    ),
    (ours.claim_message("op"), "hub.v1.MsgClaimEarnings", [(1, 2), (2, b"op")]),
    (
        ours.challenge_message(b"id", 7, "op"),
        "task.v1.MsgOpenChallengeRound",
        [(1, b"id"), (2, SEVEN), (3, b"op")],
    ),
    (
        ours.report_message(b"id", 1, b"\x05", "us", invalid=True),
        "task.v1.MsgReportDataUnavailable",
        [(1, b"id"), (2, 1), (3, b"\x05"), (4, b"us"), (6, 2)],
    ),
    (
        ours.payment_message("op", "to", 7, "uusdc"),
        "cosmos.bank.v1beta1.MsgSend",
        [(1, b"op"), (2, b"to"), (3, wire((1, b"uusdc"), (2, b"7")))],
    ),
]


@pytest.mark.parametrize(("message", "name", "fields"), CASES, ids=[name for _, name, _ in CASES])
def test_message_has_upstreams_name_and_field_numbers(message, name, fields):
    packed = ours.pack(message)
    assert (packed.type_url, packed.value) == (f"/{name}", wire(*fields))


def test_rotation_proof_of_version_1_still_opens():
    stored = {
        "format": "verifier-rotation-proof",
        "version": 1,
        "chain_id": "ours",
        "operator_address": "trueopen19dddt3retspx298cx9785g27yxxue4k0mapfen",
        "service_pubkey": "0279be667ef9dcbbac55a06295ce870b07029bfcdb2dce28d959f2815b16f81798",
        "service_key_proof": "6f93b195be8f893a549de9b4f71f4f5cf08d146d2517998b3b39ed71c5ef69dc"
        "0e1c0cd2a33e2a1521a6fe83f1a3d0056355dec221c768443472943cb2730f3f",
        "nonce": 3,
    }
    proof = parse_document(RotationProof, json.dumps(stored).encode(), "the sample")
    assert (proof.is_valid(), proof.replace(nonce=4).is_valid()) == (True, False)
