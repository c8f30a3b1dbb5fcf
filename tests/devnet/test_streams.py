"""The devnet's Builders hold a stream to the rules, so that a node which bends one fails here."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import pytest

from support.devnet import modelless_task
from verifier.devnet.peers import Ballot
from verifier.network.builders.connect import ConnectError
from verifier.network.builders.objects import SERVICE
from verifier.network.convert import to_message
from verifier.network.proto import dispatch_pb2 as wire
from verifier.network.proto import task_pb2
from verifier.protocol.dispatch import StreamBinding

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def raw_stream(net, node, nonce=None, **changes):
    """Yields a function that sends any frame, and one that reads the next."""
    builder, nonce = await node.builders.builder(net.builders[0].address), nonce or secrets.token_bytes(32)
    binding = StreamBinding(
        chain_id=net.chain_id,
        builder_operator=builder.operator,
        cortex_operator=node.operator.address,
        service_authorization_nonce=1,
        stream_nonce=nonce,
    ).replace(**changes)
    async with builder.ingress._channel.duplex(f"{SERVICE}/DispatchStream", 1 << 20, 60) as (write, read):

        def send(**fields):
            write(wire.DispatchStreamRequest(frame={"stream_nonce": nonce} | fields))

        async def receive():
            return wire.DispatchStreamResponse.FromString(await asyncio.wait_for(anext(read), 60)).frame

        send(binding=to_message(binding.signed_with(node.operator.service_key), wire.DispatchStreamBindingV1))
        yield send, receive


async def ending(receive):
    with pytest.raises(ConnectError) as caught:
        while True:
            await receive()
    return caught.value.code


@pytest.mark.parametrize(
    "frame",
    [
        {},
        {"binding": {}},
        {"cursor": 2, "verifier_handraise": {}},
        {"cursor": 1, "open_verify": {}},
        {"cursor": 1, "keepalive": {"sent_at_ms": 2}},
        {"keepalive": {"sent_at_ms": 3}},
        {"ack": {"acked_cursor": 1}},
        {"stream_nonce": bytes(32), "ack": {}},
    ],
    ids=range(8),
)
async def test_frame_out_of_place_ends_the_stream(net, node, frame):
    async with raw_stream(net, node) as (send, receive):
        send(**frame)
        assert await ending(receive) == "invalid_argument"


async def test_binding_serves_once_and_for_one_builder(net, node):
    nonce = secrets.token_bytes(32)
    async with raw_stream(net, node, nonce) as (send, receive):
        send(keepalive={"sent_at_ms": 2})
        assert (await receive()).keepalive.sent_at_ms == 2
    for options in ({"nonce": nonce}, {"builder_operator": net.builders[1].address}):
        async with raw_stream(net, node, **options) as (_, receive):
            assert await ending(receive) == "unauthenticated"


async def test_node_that_echoes_no_probe_is_cut_off(net, node):
    net.builders[0].streams.probe_seconds = 0.01
    async with raw_stream(net, node) as (_, receive):
        assert (await receive()).keepalive.sent_at_ms % 2 == 1
        assert await ending(receive) == "unavailable"


async def test_announcement_comes_again_until_it_is_acknowledged(net, node):
    task_id = net.submit(modelless_task())
    net.step()
    for acknowledged in (0, 1):
        async with raw_stream(net, node) as (send, receive):
            frame = await receive()
            assert (frame.cursor, frame.open_verify.task_id) == (1, task_id)
            send(ack={"acked_cursor": acknowledged})
            send(keepalive={"sent_at_ms": 2})
            await receive()
    async with raw_stream(net, node) as (send, receive):
        send(keepalive={"sent_at_ms": 2})
        assert (await receive()).WhichOneof("message") == "keepalive"


async def test_refused_hand_is_acknowledged_and_never_proposed(net, node):
    other, task_id = net.add_verifier(), net.submit(modelless_task())
    net.step(2)
    round_ = net.chain.round(task_id, 1)
    own, key = Ballot(round_, node.operator).handraise(net.chain), node.operator.service_key
    hands = (
        Ballot(round_, other).handraise(net.chain),
        own.signed_with(node.operator.operator_key),
        own.replace(output_hash=bytes(32)).signed_with(key),
        own.replace(recipient_pubkey=b"a key").signed_with(key),
    )
    async with raw_stream(net, node) as (send, receive):
        await receive()
        for cursor, hand in enumerate(hands, 1):
            send(cursor=cursor, verifier_handraise=to_message(hand, task_pb2.VerifierHandraiseV1))
            assert (await receive()).ack.acked_cursor == cursor
    net.step()
    assert not round_.hands and len(net.builders[0].streams.refusals) == len(hands)
