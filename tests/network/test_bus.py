"""The bus against a real nats-server, and the checks on an announcement."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.network import made_up_task, node_on, until
from verifier.devnet.chain.params import Params
from verifier.devnet.net import Devnet
from verifier.devnet.peers import Ballot
from verifier.devnet.serving import self_signed
from verifier.errors import Unavailable
from verifier.network import inbox
from verifier.network.bus import Bus
from verifier.network.convert import to_message
from verifier.network.envelope import Kind, OpenVerify, seal, unix_ms, unseal
from verifier.network.errors import Malformed
from verifier.network.hedge import cancel
from verifier.network.identity import Identity
from verifier.network.proto.bus_pb2 import OpenVerifyV1
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio
needs_nats = pytest.mark.skipif(not shutil.which("nats-server"), reason="nats-server is not on PATH")
FACTS = made_up_task().facts
CALL = OpenVerify(
    **FACTS.model_dump(include=set(OpenVerify.model_fields)), worker_operator_address=FACTS.worker_address
)
PAYLOAD = to_message(CALL, OpenVerifyV1).SerializeToString()
SUBJECT = Kind.OPEN_VERIFY.subject(FACTS.task_id)


@pytest.fixture
async def bus_node(tmp_path):
    async with Devnet(tmp_path, Params(block_seconds=None), bus=True) as net, node_on(net) as node:
        await node.step(2)
        yield node


@asynccontextmanager
async def running(node, identity=None, **options):
    bus = Bus(node.chain, node.builders, identity or node.identity, **options)
    task = asyncio.create_task(bus.run())
    try:
        yield bus
    finally:
        await cancel(task)


async def step_until(node, condition):
    async with asyncio.timeout(60):
        while not condition():
            await node.step()


@needs_nats
async def test_announcement_to_closed_round(bus_node):
    node, net, task = bus_node, bus_node.net, made_up_task()
    task_id = task.facts.task_id
    net.add_peer(), net.add_peer()
    async with running(node) as bus, asyncio.timeout(60):
        await until(lambda: bus.connected)
        net.submit(task)
        await node.step(2)
        heard = bus.announcements()
        calls = [await anext(heard) for _ in node.addresses]
        assert {(call.builder, call.task_id) for call in calls} == {
            (name, task_id) for name in node.addresses
        }

        round_ = net.chain.round(task_id, 1)
        ballot = Ballot(round_, node.operator)
        await node.step()  # the peers' hands land, and the mempool is empty again
        await bus.raise_hand(ballot.handraise(net.chain))
        await until(lambda: net.chain._mempool)
        await step_until(node, lambda: round_.selected)
        await node.builders.first(node.addresses, lambda builder: builder.submit_commit(ballot.commit()))
        await node.step()
        await node.step()
        await bus.reveal(ballot.reveal())
        await bus.reveal(ballot.reveal())
        await until(lambda: net.chain._mempool)
        await node.step()
    assert await node.chain.result_receipt(task_id, 1, node.operator.address)
    assert (await node.chain.verification_round(task_id, 1)).verdict == "PASS"
    assert not net.bus.refusals  # the repeat was dropped by the stream, not seen as a replay


@needs_nats
async def test_logs_in_again_after_expiry_and_after_a_restart(bus_node):
    net = bus_node.net
    async with running(bus_node) as bus, asyncio.timeout(60):
        await until(lambda: bus.connected)
        for session in net.bus.gate._sessions.values():
            session.write(b"-ERR 'User Authentication Expired'\r\n")
        await until(lambda: len(net.bus.gate.logins) >= 2 and bus.connected)
        await net.bus.restart(0.2)
        await until(lambda: len(net.bus.gate.logins) >= 3 and bus.connected)
        task_id = net.submit(made_up_task())
        net.step()
        assert (await anext(bus.announcements())).task_id == task_id


@needs_nats
async def test_refused_login_is_explained(bus_node):
    async with running(bus_node, replace(bus_node.identity, nonce=2)) as bus:
        await until(lambda: "check the chain id, the service key" in bus.problem)
        with pytest.raises(Unavailable, match="the bus is down"):
            await bus.reveal((await bus_node.select())[1].reveal())


@asynccontextmanager
async def nats_server(folder, *options):
    """Yields its URLs."""
    arguments = "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", folder, *options
    server = await asyncio.create_subprocess_exec(
        "nats-server", *arguments, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        await until(lambda: any(path.read_bytes() for path in folder.glob("*.ports")))
        yield json.loads(next(folder.glob("*.ports")).read_bytes())["nats"]
    finally:
        server.kill()
        await server.wait()


@needs_nats
async def test_configured_server_needs_no_sentinel_but_its_own_authority(node, tmp_path):
    pem = tmp_path / "bus.pem"
    ours, other = (self_signed(path, names_host=True).pem for path in (pem, tmp_path / "other.pem"))
    async with nats_server(tmp_path, "--tls", "--tlscert", pem, "--tlskey", pem) as servers:
        async with running(node, servers=servers, ca_pem=other) as bus:
            await until(lambda: "CERTIFICATE_VERIFY_FAILED" in bus.problem)
        async with running(node, servers=servers, ca_pem=ours) as bus:
            await until(lambda: bus.connected)
            with pytest.raises(Unavailable, match="did not take"):  # this server has no stream
                await bus.reveal((await node.select())[1].reveal())


@needs_nats
async def test_plaintext_server_needs_an_opt_in(node, tmp_path):
    async with nats_server(tmp_path) as servers:
        async with running(node, servers=servers) as bus:
            await until(lambda: "do not allow plaintext" in bus.problem)
        async with running(node, servers=servers, allow_plaintext=True) as bus:
            await until(lambda: bus.connected)


def announcement(sender, payload=PAYLOAD, age_ms=0, **changes):
    envelope = seal(sender, Kind.OPEN_VERIFY, FACTS.task_id, payload, unix_ms() - age_ms)
    return envelope.replace(**changes).signed_with(sender.key).encode()


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (lambda _: bytes(2**20 + 1), "the limit is"),
        (lambda _: b"\xff", "do not decode"),
        (lambda sender: announcement(sender, subject=Kind.OPEN_VERIFY.subject(bytes(32))), "another subject"),
        (lambda sender: announcement(sender, payload_type=6), "unfit"),
        (lambda sender: announcement(sender, sender_participant_type=1), "unfit"),
        (lambda sender: announcement(sender, chain_id="other"), "another chain"),
        (lambda sender: announcement(sender, expires_at_unix_ms=2**63), "lifetime"),
        (lambda sender: announcement(sender, age_ms=-600_000), "future"),
        (lambda sender: announcement(sender, age_ms=600_000), "expired"),
        (lambda sender: announcement(sender, payload_digest=bytes(32)), "digest"),
        (lambda sender: announcement(replace(sender, nonce=2)), "active service key"),
        (lambda sender: announcement(replace(sender, operator=SigningKey().address)), "active service key"),
        (lambda sender: announcement(replace(sender, key=SigningKey())), "not signed"),
        (lambda sender: announcement(sender, PAYLOAD.replace(FACTS.task_id, bytes(32))), "another Task"),
    ],
)
async def test_forged_announcement_is_dropped(node, forge, reason):
    with pytest.raises(Malformed, match=reason):
        await inbox.Inbox(node.chain, node.net.chain_id).admit(SUBJECT, forge(node.net.builders[0].identity))


async def test_replay_is_dropped_and_a_forgery_cannot_use_up_an_id(node, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_REMEMBERED", 8)
    await node.step(2)
    box, sender = inbox.Inbox(node.chain, node.net.chain_id), node.net.builders[0].identity
    with pytest.raises(Malformed, match="not signed"):
        await box.admit(SUBJECT, announcement(replace(sender, key=SigningKey()), message_id="m"))
    assert (
        await box.admit(SUBJECT, announcement(sender, message_id="m", nonce=bytes(32)))
    ).builder == sender.operator
    for repeated in ({"message_id": "m"}, {"nonce": bytes(32)}):
        with pytest.raises(Malformed, match="seen before"):
            await box.admit(SUBJECT, announcement(sender, **repeated))
    for _ in range(20):
        await box.admit(SUBJECT, announcement(sender))
    assert len(box._seen) == 8


async def test_builder_out_of_office_is_not_heard(node, monkeypatch):
    async def others():
        return node.addresses[1:]

    monkeypatch.setattr(node.chain, "builder_set", others)
    with pytest.raises(Malformed, match="not in the Builder set"):
        await inbox.Inbox(node.chain, node.net.chain_id).admit(
            SUBJECT, announcement(node.net.builders[0].identity)
        )


SENDER = Identity("chain", SigningKey(b"\1" * 32).address, SigningKey(b"\2" * 32), 1)


@given(st.integers(0, 600), st.binary(min_size=1, max_size=4))
def test_changed_envelope_never_passes_as_something_else(place, noise):
    original = seal(SENDER, Kind.OPEN_VERIFY, FACTS.task_id, PAYLOAD, 1000)
    data = original.encode()
    with suppress(Malformed):
        read = unseal(
            data[:place] + noise + data[place + len(noise) :], SUBJECT, Kind.OPEN_VERIFY, "chain", 1000
        )
        assert read == original or not read.is_signed_by(SENDER.key.public_key)
