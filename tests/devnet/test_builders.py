"""The Builders, called through the node's own client over pinned TLS."""

import asyncio
import secrets

import httpx
import pytest

from support.devnet import clients_of, modelless_task
from support.waiting import until
from verifier.devnet.builder.ingress import MAX_CHUNK_BYTES, MAX_RANGE_BYTES
from verifier.devnet.peers import Ballot
from verifier.errors import InvalidEvidence
from verifier.network.builders import objects
from verifier.network.builders.connect import Channel, ConnectError
from verifier.network.builders.objects import SERVICE, ByteRange, ObjectRef, RequestAuth
from verifier.network.convert import to_message
from verifier.network.errors import Advice, BuilderError
from verifier.network.http import new_client, pinned_tls
from verifier.network.proto import nexus_pb2 as nexus
from verifier.protocol.framing import digest
from verifier.task.checks import TOKENS, VALUES

pytestmark = pytest.mark.anyio


@pytest.fixture
async def builder(net, node):
    """The node's client for the first Builder."""
    return await node.builders.builder(net.builders[0].address)


@pytest.fixture
async def channel(net):
    listed = net.chain.hub.builders[net.builders[0].address]
    async with new_client(pinned_tls(listed.tls_pubkey_hash)) as client:
        yield Channel(client, httpx.URL(listed.uri), {})


def auth(net, node, method, body, key=None, **changes):
    unsigned = RequestAuth(
        chain_id=net.chain_id,
        builder_operator_address=net.builders[0].address,
        rpc_method=f"{SERVICE}/{method}",
        body_digest=body,
        requester_address=node.operator.address,
        service_authorization_nonce=1,
        request_nonce=secrets.token_bytes(32),
        expiry_height=net.height + 20,
    ).replace(**changes)
    signature = (key or node.operator.service_key).sign(unsigned.signing_digest())
    return to_message(unsigned.replace(signature=signature), nexus.TaskDataRequestAuthV1)


async def stream(channel, method, requests):
    return [frame async for frame in channel.stream(f"{SERVICE}/{method}", requests, 1 << 20, 30)]


def is_asleep(task):
    """Whether it is a server's handler in the midst of a delay."""
    innermost = task.get_coro()
    while hasattr(innermost.cr_await, "cr_await"):
        innermost = innermost.cr_await
    return is_handler(task) and innermost.__name__ == "sleep"


def is_handler(task):
    return "run_asgi" in repr(task)


def fetchers(builder, duty):
    return {
        "input": lambda: builder.fetch_input(duty.facts),
        "output": lambda: builder.fetch_output(duty.facts),
        "tokens": lambda: builder.fetch_bundle(duty.facts, duty.profile, TOKENS),
        "values": lambda: builder.fetch_bundle(duty.facts, duty.profile, VALUES),
    }


@pytest.mark.parametrize(
    "task", [modelless_task(tokens=800), modelless_task(output=b"")], ids=["chunks", "empty"]
)
async def test_every_builder_serves_the_task_byte_for_byte(net, node, task, duty):
    for server in net.builders:
        builder = await node.builders.builder(server.address)
        served = [await fetch() for fetch in fetchers(builder, duty).values()]
        assert served == [task.input, task.output, task.tokens, task.values]


async def test_health_is_served_and_the_stream_refuses_http_1(channel):
    assert b"ok" in await channel.get("/healthz", 1000, 30)
    with pytest.raises(ConnectError, match="505"):
        await stream(channel, "DispatchStream", [])


async def test_a_hash_without_its_prefix_is_malformed(net, node, duty, channel):
    ref, method = ObjectRef.output(duty.facts), "GetTaskDataMetadata"
    for part, name in (
        ("object_ref", "task_id"),
        ("object_ref", "content_hash"),
        ("request_auth", "body_digest"),
    ):
        request = nexus.GetTaskDataMetadataRequest(
            object_ref=to_message(ref, nexus.TaskDataObjectRefV1),
            request_auth=auth(net, node, method, objects.metadata_body(ref)),
        )
        holder = getattr(request, part)
        setattr(holder, name, getattr(holder, name)[2:])
        with pytest.raises(ConnectError, match="NEXUS_DATA_MALFORMED"):
            await channel.unary(f"{SERVICE}/{method}", request, 1 << 20, 30)


async def test_only_a_selected_verifier_reads_and_only_until_retention_ends(net, node, builder, duty):
    async with clients_of(net, net.add_verifier()) as outsider:
        with pytest.raises(BuilderError, match="not a selected verifier"):
            await (await outsider.builders.builder(builder.operator)).fetch_output(duty.facts)
    net.step(80)
    await node.chain.latest_block()
    with pytest.raises(BuilderError, match="NEXUS_DATA_AUTHORITY_UNAVAILABLE"):
        await builder.fetch_output(duty.facts)
    assert net.chain.tasks[duty.facts.task_id].compacted_height and not net.builders[0].uploads


async def test_request_auth_is_checked_field_by_field(net, node, duty, channel):
    ref, method = ObjectRef.output(duty.facts), "GetTaskDataMetadata"

    async def code(signed):
        wire_ref = to_message(ref, nexus.TaskDataObjectRefV1)
        request = nexus.GetTaskDataMetadataRequest(object_ref=wire_ref, request_auth=signed)
        try:
            await channel.unary(f"{SERVICE}/{method}", request, 1 << 20, 30)
        except ConnectError as error:
            return error.code
        return "ok"

    body = objects.metadata_body(ref)
    for changes, expected in (
        ({"expiry_height": net.height}, "ok"),
        ({"expiry_height": net.height - 1}, "deadline_exceeded"),
        ({"expiry_height": net.height + 21}, "deadline_exceeded"),
        ({"key": node.operator.operator_key}, "permission_denied"),
        ({"service_authorization_nonce": 2}, "permission_denied"),
        ({"chain_id": "another"}, "permission_denied"),
        ({"builder_operator_address": net.builders[1].address}, "permission_denied"),
        ({"rpc_method": f"{SERVICE}/FetchTaskData"}, "permission_denied"),
        ({"body_digest": bytes(32)}, "permission_denied"),
        ({"request_nonce": b"short"}, "invalid_argument"),
    ):
        assert await code(auth(net, node, method, body, **changes)) == expected, changes
    once = auth(net, node, method, body)
    assert await code(once) == "ok"
    net.step(20)
    assert await code(once) == "permission_denied"


@pytest.mark.parametrize("task", [modelless_task(output=b"x" * (MAX_RANGE_BYTES + 1))], ids=["long"])
async def test_a_range_must_be_inside_the_object_and_the_limit(net, node, duty, channel):
    ref = ObjectRef.output(duty.facts)

    async def fetch(span):
        request = nexus.FetchTaskDataRequest(
            object_ref=to_message(ref, nexus.TaskDataObjectRefV1),
            range=span and to_message(span, nexus.ByteRangeV1),
            request_auth=auth(net, node, "FetchTaskData", objects.fetch_body(ref, span)),
        )
        frames = await stream(channel, "FetchTaskData", [request])
        chunks = [nexus.FetchTaskDataResponse.FromString(frame).chunk for frame in frames[1:]]
        return [(chunk.offset, len(chunk.data), chunk.eof) for chunk in chunks]

    expected = [(7, MAX_CHUNK_BYTES, False), (7 + MAX_CHUNK_BYTES, 1, True)]
    assert await fetch(ByteRange(offset=7, length=MAX_CHUNK_BYTES + 1)) == expected
    for span in (None, ByteRange(offset=0, length=0), ByteRange(offset=MAX_RANGE_BYTES, length=2)):
        with pytest.raises(ConnectError, match="RANGE_INVALID"):
            await fetch(span)


async def test_a_duty_goes_through_a_builder_from_commit_to_closed_round(net, node, builder, duty):
    ballot = Ballot(duty, node.operator)
    await builder.submit_commit(ballot.commit())
    assert not duty.commits
    net.step()
    await builder.submit_commit(ballot.commit())
    confirmation = await builder.store_bundle(duty.facts, ballot.bundle(), ballot.reveal())
    await builder.submit_result(ballot.reveal())
    net.step()
    assert await builder.store_bundle(duty.facts, ballot.bundle(), ballot.reveal()) == confirmation
    assert (
        await builder.ingress.fetch(confirmation.object_ref, confirmation.size_bytes)
        == ballot.bundle().manifest
    )
    assert len((await net.closed(duty.facts.task_id)).cluster) == 3 and not net.ledger.troubles


async def test_uploads_are_checked_and_stay_unready_until_finalized(net, node, builder, duty, channel):
    me, ballot = node.operator.address, Ballot(duty, node.operator)
    ref = ObjectRef.verifier_manifest(duty.facts, me, ballot.reveal().verifier_evidence_bundle_hash)
    long = bytes(MAX_CHUNK_BYTES + 1)
    frame, artifact = nexus.UploadTaskResultObjectRequest, ref.artifact(digest(long))
    for size, chunks in ((len(long), [long]), (5, [b"four"]), (3, [b"four"]), (0, [])):
        header = frame.Header(
            object_ref=to_message(artifact, nexus.TaskDataObjectRefV1),
            size_bytes=size,
            request_auth=auth(net, node, "UploadTaskResultObject", objects.upload_body(artifact, size)),
        )
        with pytest.raises(ConnectError, match="MALFORMED"):
            await stream(
                channel, "UploadTaskResultObject", [frame(header=header), *(frame(chunk=c) for c in chunks)]
            )
    with pytest.raises(BuilderError, match="HASH_MISMATCH"):
        await builder.ingress.upload(ref, b"other bytes")
    with pytest.raises(BuilderError, match="UNAUTHORIZED"):
        await builder.ingress.upload(artifact.replace(producer_operator=duty.selected[1]), long)
    await builder.ingress.upload(ref, ballot.bundle().manifest)
    with pytest.raises(BuilderError, match="not ready"):
        await builder.ingress.metadata(ref)
    with pytest.raises(BuilderError, match="NOT_READY"):
        await builder.ingress.fetch(ref, 1)
    with pytest.raises(BuilderError, match="proof has not been uploaded"):
        await builder.ingress.finalize(duty.facts, ballot.reveal())
    assert net.ledger.duty(duty.facts.task_id, me).early_salts == {"finalize"}


async def test_a_relay_says_why_it_refuses(net, node, builder, duty):
    ballot = Ballot(duty, node.operator)

    async def refusal(call):
        with pytest.raises(BuilderError) as caught:
            await call
        return caught.value.code

    assert await refusal(builder.submit_result(ballot.reveal())) == "failed_precondition"
    assert await refusal(builder.submit_commit(ballot.commit().replace(task_id=bytes(32)))) == "not_found"
    assert (
        await refusal(builder.submit_commit(Ballot(duty, net.add_verifier()).commit())) == "permission_denied"
    )
    await builder.submit_commit(ballot.commit())
    net.step()
    assert await refusal(builder.submit_commit(Ballot(duty, node.operator).commit())) == "invalid_argument"


async def test_a_dropping_relay_sends_nothing_on_but_the_ledger_sees_it(net, node, builder, duty):
    me = node.operator.address
    net.builders[0].faults.relay_drops = True
    for _ in range(2):
        await builder.submit_commit(Ballot(duty, node.operator).commit())
    net.step()
    assert me not in duty.commits
    assert net.ledger.duty(duty.facts.task_id, me).conflicts == {"commit by builder"}
    net.builders[0].faults.relay_not_offered = True
    with pytest.raises(BuilderError) as caught:
        await builder.submit_commit(Ballot(duty, node.operator).commit())
    assert caught.value.advice == Advice.SELF_RESCUE


@pytest.mark.parametrize(
    ("fault", "value", "reason"),
    [
        ("down", True, "connection"),
        ("lag_blocks", 1, "not a selected verifier"),
        ("lag_blocks", 11, "EXPIRED"),
        ("truncating", True, "cut short"),
        ("corrupting", True, "output"),
        ("endless", True, "malformed"),
        ("endless_metadata", True, "malformed"),
    ],
)
async def test_a_fault_spoils_one_builder_until_it_is_healed(
    net, node, task, builder, duty, fault, value, reason
):
    assert await builder.fetch_output(duty.facts) == task.output
    setattr(net.builders[0].faults, fault, value)
    with pytest.raises((BuilderError, InvalidEvidence), match=reason):
        await builder.fetch_output(duty.facts)
    assert await node.builders.first(duty.builders, lambda one: one.fetch_output(duty.facts)) == task.output
    await until(lambda: not any(map(is_handler, asyncio.all_tasks())))
    net.heal()
    assert await builder.fetch_output(duty.facts) == task.output


async def test_a_slow_builder_is_overtaken(net, node, duty):
    async def name(builder):
        await builder.fetch_output(duty.facts)
        return builder.operator

    net.builders[0].faults.delay_seconds = 600
    assert await node.builders.first(duty.builders, name, delay=0.01) != duty.builders[0]


async def test_a_slow_builder_relays_a_commit_whose_sender_has_given_up(net, node, builder, duty):
    net.builders[0].faults.delay_seconds = 0.3
    row = net.ledger.duty(duty.facts.task_id, node.operator.address)
    sending = asyncio.create_task(builder.submit_commit(Ballot(duty, node.operator).commit()))
    await until(lambda: row.commit_routes or any(map(is_asleep, asyncio.all_tasks())))
    sending.cancel()
    await until(lambda: row.commit_routes)
    net.step()
    assert row.operator in duty.commits


@pytest.mark.parametrize("part", ["input", "output", "tokens", "values"])
async def test_a_part_can_be_withheld_by_a_builder_or_for_a_task(net, builder, duty, part):
    async def missing():
        results = await asyncio.gather(
            *(fetch() for fetch in fetchers(builder, duty).values()), return_exceptions=True
        )
        return [
            name
            for name, result in zip(fetchers(builder, duty), results, strict=True)
            if isinstance(result, BuilderError)
        ]

    net.builders[0].faults.withheld = {part}
    assert await missing() == [part]
    net.heal()
    net.withhold(duty.facts.task_id, part)
    assert await missing() == [part]
    net.withhold(duty.facts.task_id)
    assert await missing() == []


async def test_values_can_be_held_back_until_the_reveal_phase(net, node, task, builder, duty):
    net.builders[0].faults.values_at_reveal = True
    with pytest.raises(BuilderError, match="NOT_READY"):
        await fetchers(builder, duty)["values"]()
    await builder.submit_commit(Ballot(duty, node.operator).commit())
    net.step()
    assert await fetchers(builder, duty)["values"]() == task.values
