"""The bus, on a real nats-server, through the node's own client."""

import asyncio
import socket
import ssl
import subprocess
import sys
from dataclasses import replace

import pytest
from nats.aio.client import Client
from nats.errors import Error as NatsError

from support.devnet import modelless_task, until
from verifier.devnet.bus.server import find_nats_server
from verifier.devnet.peers import Ballot
from verifier.network.bus import Bus
from verifier.network.convert import to_message
from verifier.network.envelope import Kind, seal, unix_ms
from verifier.network.login import NatsUser, bind_user
from verifier.network.proto import task_pb2

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not find_nats_server(), reason="needs nats-server on PATH"),
]


@pytest.fixture
def has_bus():
    return True


@pytest.fixture
async def bus(node):
    """It finds the server, its authority and the login through a Builder, with no settings."""
    bus = Bus(node.chain, node.builders, node.identity)
    running = asyncio.create_task(bus.run())
    await until(lambda: bus.connected)
    yield bus
    running.cancel()
    await asyncio.wait([running])


async def log_in(net, identity, *, jwt=None, signer=None, issued=0):
    async def ignore(error):
        pass

    client, user = Client(), NatsUser()
    try:
        await client.connect(
            net.bus.url,
            tls=ssl.create_default_context(cadata=net.bus.gate.certificate.pem),
            token=bind_user(identity, user, unix_ms() + issued).token(),
            user_jwt_cb=(jwt or net.bus.gate.sentinel_jwt).encode,
            signature_cb=(signer or user).sign_nonce,
            allow_reconnect=False,
            connect_timeout=30,
            error_cb=ignore,
        )
    except NatsError:
        await client.close()
        raise
    return client


async def test_a_task_goes_from_announcement_to_closed_round(net, node, bus, task):
    me = node.operator.address
    net.add_peer()
    net.add_peer()
    net.builders[2].faults.down = True
    task_id = net.submit(task)
    net.step(2)
    calls = bus.announcements()
    heard = [await asyncio.wait_for(anext(calls), 60) for _ in range(2)]
    assert [(call.builder, call.task_id) for call in heard] == [
        (one.address, task_id) for one in net.builders[:2]
    ]
    round_ = net.chain.round(task_id, 1)
    ballot = Ballot(round_, node.operator)
    await bus.raise_hand(ballot.handraise(net.chain))
    await until(lambda: net.bus.accepted == 1)
    net.step(21)
    assert me in round_.selected and round_.attesters == {call.builder for call in heard}
    await node.chain.latest_block()
    await node.sender.commit(ballot.commit())
    net.step()
    await bus.reveal(ballot.reveal())
    await until(lambda: net.bus.accepted == 2)
    net.step()
    assert me in (await net.closed(task_id)).cluster
    assert net.ledger.duty(task_id, me).reveal_routes == {"bus"} and not net.bus.refusals


async def test_after_a_restart_the_node_logs_in_again_and_hears_new_tasks(net, node, bus):
    await net.bus.restart()
    await until(lambda: len(net.bus.gate.logins) >= 2 and bus.connected)
    task_id = net.submit(modelless_task())
    net.step()
    assert (await asyncio.wait_for(anext(bus.announcements()), 60)).task_id == task_id


async def test_a_bad_login_is_an_authorization_violation(net, node):
    identity = node.identity
    for who, options, cause in (
        (identity, {"jwt": "a.b.c"}, "sentinel"),
        (identity, {"signer": NatsUser()}, "Signature"),
        (identity, {"issued": 600_000}, "future"),
        (replace(identity, chain_id="another"), {}, "another chain"),
        (replace(identity, nonce=2), {}, "nonce"),
        (replace(identity, key=node.operator.operator_key), {}, "service signature"),
        (replace(identity, operator=identity.key.address), {}, "not found"),
    ):
        with pytest.raises(NatsError, match="Authorization Violation"):
            await log_in(net, who, **options)
        assert cause in net.bus.gate.refusals[-1]
    assert not net.bus.gate.logins


async def test_a_node_has_only_a_nodes_permissions(net, node):
    client = await log_in(net, node.identity)
    await client.subscribe("trueopen.>")
    await until(lambda: "violation for subscription" in str(client.last_error))
    await client.publish(Kind.OPEN_VERIFY.subject(bytes(32)), b"")
    await until(lambda: "violation for publish" in str(client.last_error))
    await client.close()


async def test_builders_drop_bad_envelopes_and_the_ledger_still_sees_a_salt(net, node, duty):
    task_id, identity = duty.facts.task_id, node.identity
    payload = to_message(Ballot(duty, node.operator).reveal(), task_pb2.ResultReceiptV3).SerializeToString()

    def sealed(sender=identity, task_id=task_id, payload=payload, age=0):
        return seal(sender, Kind.VERIFY_RESULT, task_id, payload, unix_ms() - age).encode()

    good = sealed()
    cases = (
        (sealed(age=600_000), "expired"),
        (sealed(replace(identity, key=node.operator.operator_key)), "signature"),
        (sealed(task_id=bytes(32)), "another subject"),
        (sealed(payload=payload + b"\xf8\x01\x01"), "canonical"),
        (good + b"\x08\x01", "canonical"),
        (b"\xff", "do not decode"),
        (good, "replay"),
    )
    client = await log_in(net, identity)
    for data in (good, *(data for data, _ in cases)):
        await client.publish(Kind.VERIFY_RESULT.subject(task_id), data)
    await until(lambda: len(net.bus.refusals) == len(cases))
    await client.close()
    assert all(cause in refusal for (_, cause), refusal in zip(cases, net.bus.refusals, strict=True))
    assert net.ledger.duty(task_id, node.operator.address).early_salts == {"bus"}


async def test_nats_server_dies_with_a_parent_that_is_killed(tmp_path):
    script = """
import asyncio, pathlib, sys
from verifier.devnet.bus.server import NatsServer
async def main():
    server = NatsServer(pathlib.Path(sys.argv[1]))
    await server.start()
    print(server.port, flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as parent:
        try:
            connection = socket.create_connection(("127.0.0.1", int(parent.stdout.readline())), timeout=60)
            lines = connection.makefile("rb")
            assert lines.readline().startswith(b"INFO")
        finally:
            parent.kill()
    with connection, lines:
        assert lines.read() == b""  # a server that lived on would say that our login has timed out
