"""Our client against the devnet's Builders, whose framing is the connectrpc library's."""

import asyncio
import tracemalloc
from dataclasses import replace

import pytest

from support.network import made_up_task, model, raw_server, redirect
from verifier.devnet.builder import access
from verifier.devnet.serving import self_signed
from verifier.errors import InvalidEvidence
from verifier.network.builders.directory import Builders
from verifier.network.builders.ingress import Timeouts
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.errors import Advice, AllBuildersFailed, BuilderError
from verifier.protocol.signatures import SigningKey
from verifier.task import checks
from verifier.task.checks import TOKENS, VALUES
from verifier.task.data import TaskData

pytestmark = pytest.mark.anyio


def whole_task(facts):
    async def fetch(builder):
        profile = model().profile
        bundles = [await builder.fetch_bundle(facts, profile, kind) for kind in (TOKENS, VALUES)]
        task = TaskData(facts, await builder.fetch_input(facts), await builder.fetch_output(facts), *bundles)
        checks.open_task(task, profile)
        return builder.operator, task

    return fetch


async def failure(node, operation, builders=None):
    with pytest.raises(BuilderError) as caught:
        await (builders or node.builders).call(node.addresses[0], operation)
    return caught.value


@pytest.mark.parametrize("output", [b"", b"words " * 100_000], ids=["empty", "several chunks"])
async def test_every_object_arrives_byte_for_byte(node, output):
    task, _ = await node.select(made_up_task(output=output))
    facts = await node.chain.task_facts(task.facts.task_id, 1)
    _, fetched = await node.builders.call(node.addresses[0], whole_task(facts))
    assert fetched == replace(task, worker_public_key=None)


async def test_commit_bundle_and_reveal_close_a_round(node):
    task, ballot = await node.select()
    facts, operator = task.facts, node.operator.address
    commit = ballot.commit()
    answers = await node.builders.each(node.addresses, lambda builder: builder.submit_commit(commit))
    assert answers == dict.fromkeys(node.addresses)
    await node.step()
    assert (await node.chain.commit(facts.task_id, 1, operator)).commit_hash == commit.commit_hash

    receipt, builder = ballot.reveal(), await node.builders.builder(node.addresses[1])
    confirmation = await builder.store_bundle(facts, ballot.bundle(), receipt)
    assert confirmation.object_ref.content_hash == receipt.verifier_evidence_bundle_hash
    assert await builder.store_bundle(facts, ballot.bundle(), receipt) == confirmation
    await builder.submit_result(receipt)
    await node.step()
    landed = await node.chain.result_receipt(facts.task_id, 1, operator)
    assert (landed.salt, landed.metric_summary) == (receipt.salt, receipt.metric_summary)
    assert landed.result_receipt_signing_digest == receipt.signing_digest()
    assert (await node.chain.verification_round(facts.task_id, 1)).verdict == "PASS"


async def test_confirmation_by_another_key_is_refused(node):
    task, ballot = await node.select()
    await node.builders.first(node.addresses, lambda builder: builder.submit_commit(ballot.commit()))
    await node.step()
    redirect(node, service_pubkey=SigningKey().public_key)
    error = await failure(node, lambda b: b.store_bundle(task.facts, ballot.bundle(), ballot.reveal()))
    assert "no valid signature" in error.reason


async def test_confirmation_is_repeated_under_the_builders_previous_key(node):
    task, ballot = await node.select()
    builder = await node.builders.builder(node.addresses[0])
    await builder.submit_commit(ballot.commit())
    await node.step()
    first = await builder.store_bundle(task.facts, ballot.bundle(), ballot.reveal())
    node.net.builders[0].rotate_key()
    await node.step()
    assert await builder.store_bundle(task.facts, ballot.bundle(), ballot.reveal()) == first


async def test_support_confirmation_is_relayed_once_in_an_epoch(node):
    hub, builder = node.net.chain.hub, await node.builders.builder(node.addresses[0])
    unsigned = SupportConfirmation(
        chain_id=node.net.chain_id,
        epoch_index=hub.epoch,
        operator_address=node.operator.address,
        supported_models=(model().profile.model_id,),
        service_authorization_nonce=1,
        expiry_height=node.net.height + 10,
    )
    key = node.operator.service_key
    for _ in range(2):
        await builder.confirm_support(unsigned.signed_with(key))
        await node.step()
    assert await node.chain.has_confirmed_support(node.operator.address, unsigned.epoch_index)
    for refused, code in (
        (unsigned.signed_with(SigningKey()), "unauthenticated"),
        (unsigned.replace(epoch_index=99).signed_with(key), "failed_precondition"),
        (unsigned.replace(expiry_height=unsigned.expiry_height + 1).signed_with(key), "already_exists"),
    ):
        assert (await failure(node, lambda one, sent=refused: one.confirm_support(sent))).code == code


@pytest.mark.parametrize(
    "fault",
    [
        {"down": True},
        {"delay_seconds": 600},
        {"lag_blocks": 5},
        {"truncating": True},
        {"corrupting": True},
        {"endless": True},
        {"endless_metadata": True},
        {"withheld": {"tokens"}},
    ],
    ids=lambda fault: next(iter(fault)),
)
async def test_one_good_builder_is_enough(node, fault):
    task, _ = await node.select()
    for builder in node.net.builders[:2]:
        builder.faults = replace(builder.faults, **fault)
    _, fetched = await node.builders.first(node.addresses, whole_task(task.facts), delay=0.02)
    assert fetched.values == task.values
    assert node.addresses[2] not in dict(node.errors)


@pytest.mark.parametrize(("lag", "window"), [(11, 20), (30, 20), (120, 604_800)])
async def test_data_is_served_although_our_height_is_behind_the_builders(node, monkeypatch, lag, window):
    async def height():
        return node.net.height - lag

    await node.step(lag)
    task, _ = await node.select()
    monkeypatch.setattr(access, "EXPIRY_WINDOW_BLOCKS", window)
    monkeypatch.setattr(node.chain, "height", height)
    _, fetched = await node.builders.call(node.addresses[0], whole_task(task.facts))
    assert fetched.values == task.values


async def test_preferred_builder_is_asked_alone_while_it_answers(node):
    task, _ = await node.select()
    last = node.addresses[2]
    assert (await node.builders.first(node.addresses, whole_task(task.facts), prefer=last, delay=600))[
        0
    ] == last


async def test_builder_that_failed_goes_last_next_time(node):
    task, _ = await node.select()
    node.net.builders[0].faults.down = True
    for _ in range(3):
        await node.builders.first(node.addresses, whole_task(task.facts), prefer=node.addresses[0], delay=600)
    assert len(node.errors) == 1


async def test_each_builders_cause_is_kept(node):
    task, _ = await node.select()
    down, corrupting, empty = node.net.builders
    down.faults.down = corrupting.faults.corrupting = True
    empty.faults.withheld = {"output"}
    with pytest.raises(AllBuildersFailed) as caught:
        await node.builders.first(node.addresses, lambda builder: builder.fetch_output(task.facts))
    causes = caught.value.causes
    assert (causes[down.address].code, causes[empty.address].code) == ("connection", "not_found")
    assert {name: cause.check for name, cause in caught.value.invalid.items()} == {
        corrupting.address: "output-hash"
    }
    assert dict(node.errors) == causes


@pytest.mark.parametrize("fault", ["endless", "endless_metadata"])
async def test_endless_answer_is_refused_in_bounded_memory(node, fault):
    task, _ = await node.select()
    await node.builders.call(node.addresses[0], lambda builder: builder.fetch_output(task.facts))
    setattr(node.net.builders[0].faults, fault, True)
    tracemalloc.start()
    try:
        error = await failure(node, lambda builder: builder.fetch_output(task.facts))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert error.code == "malformed"
    assert peak < 16 << 20  # the server's buffers count too


async def test_size_is_checked_before_download(node, monkeypatch):
    task, _ = await node.select()
    builder = await node.builders.builder(node.addresses[0])
    monkeypatch.setattr(builder.ingress, "fetch", lambda *_: pytest.fail("it was downloaded"))
    monkeypatch.setattr(checks, "MAX_INPUT_BYTES", 3)
    with pytest.raises(InvalidEvidence, match="size-limit"):
        await builder.fetch_input(task.facts)
    with pytest.raises(InvalidEvidence, match="output-size"):
        await builder.fetch_output(task.facts.replace(output_size_bytes=1))


async def test_receipt_with_a_bad_signature_does_not_cost_the_output(node):
    task, _ = await node.select()
    builder = await node.builders.builder(node.addresses[0])
    assert await builder.fetch_output(task.facts, task.worker_public_key) == task.output
    assert await builder.fetch_output(task.facts, SigningKey().public_key) == replace(
        task.output, receipt=None
    )


async def test_builder_that_relays_nothing_advises_self_rescue(node):
    _, ballot = await node.select()
    node.net.builders[0].faults.relay_not_offered = True
    assert (await failure(node, lambda b: b.submit_commit(ballot.commit()))).advice is Advice.SELF_RESCUE


async def test_wrong_pin_fails_before_any_request_byte(node, tmp_path):
    received = []

    async def record(reader, _):
        received.append(await reader.read(100))

    impostor = self_signed(tmp_path / "impostor.pem")
    async with raw_server(record, impostor.context) as port:
        redirect(node, uri=f"https://127.0.0.1:{port}")
        error = await failure(node, lambda builder: builder.ingress.health())
        assert (error.code, error.advice) == ("pin", Advice.NEXT_BUILDER)
        assert not any(received)
        redirect(node, tls_pubkey_hash=impostor.pin)
        await failure(node, lambda builder: builder.ingress.health())
        assert received[-1].startswith(b"GET ")


async def test_descriptor_is_read_again_after_a_mismatch(node):
    task, _ = await node.select()
    right = redirect(node, tls_pubkey_hash=bytes(32))
    await node.builders.builder(node.addresses[0])
    redirect(node, tls_pubkey_hash=right.tls_pubkey_hash)
    assert await node.builders.call(node.addresses[0], lambda b: b.fetch_input(task.facts)) == task.input


async def test_self_signed_builder_without_a_pin_is_refused(node):
    redirect(node, tls_pubkey_hash=None)
    assert (await failure(node, lambda builder: builder.ingress.health())).code == "tls"


async def test_plaintext_needs_an_opt_in_and_is_never_a_fallback(node, monkeypatch):
    requests = []

    async def answer(reader, writer):
        requests.append(await reader.read(4096))
        writer.write(b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n")

    async def call(builder):
        return await builder.fetch_input(facts)

    facts = made_up_task().facts
    async with raw_server(answer) as port:
        redirect(node, uri=f"grpc://127.0.0.1:{port}")
        assert (await failure(node, call)).code == "descriptor"
        redirect(node, uri=f"grpcs://127.0.0.1:{port}")
        assert (await failure(node, call)).code == "tls"
        assert not any(b"POST" in request for request in requests)

        requests.clear()
        redirect(node, uri=f"grpc://127.0.0.1:{port}")
        monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{port}")
        keys = dict(zip(node.addresses, ("first", "second", "third"), strict=True))
        async with Builders(node.chain, node.identity, allow_plaintext=True, api_keys=keys) as builders:
            assert "307" in (await failure(node, call, builders)).reason
    [request] = requests  # the redirect was not followed
    assert request.startswith(b"POST /nexus.v1.")  # a request through a proxy would name the host
    assert b"x-api-key: first\r\n" in request.lower()


@pytest.mark.parametrize(
    "answer",
    [
        b"not HTTP at all\r\n\r\n",
        b"HTTP/1.1 200 \xff\xfe\r\nContent-Length: 5\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\xff: \xff\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"y" * 100_000,
        b"HTTP/1.1 101 Switching\r\nUpgrade: tcp\r\nConnection: upgrade\r\n\r\n",
    ],
    ids=range(6),
)
async def test_an_answer_that_is_not_http_fails_only_that_builder(node, tmp_path, answer):
    async def garble(reader, writer):
        await reader.read(100)
        writer.write(answer)

    server = self_signed(tmp_path / "server.pem")
    async with raw_server(garble, server.context) as port:
        redirect(node, uri=f"https://127.0.0.1:{port}", tls_pubkey_hash=server.pin)
        assert (await failure(node, lambda builder: builder.ingress.health())).advice is not Advice.STOP


@pytest.mark.parametrize("uri", ["ftp://127.0.0.1", "https://", "https://127.0.0.1:99999", "\x1b[2J", ""])
async def test_unusable_descriptor_names_its_cause(node, uri):
    redirect(node, uri=uri)
    error = await failure(node, lambda builder: builder.ingress.health())
    assert error.code == "descriptor"
    assert error.reason.isprintable()


@pytest.mark.parametrize("timeouts", [Timeouts(stall=0.1, call=600), Timeouts(stall=600, call=0.3)])
async def test_silent_or_dripping_builder_cannot_hold_us(node, timeouts):
    async def drip(_, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            await asyncio.sleep(600 if timeouts.stall < 1 else 0.01)
            writer.write(b"x")
            await writer.drain()

    async with (
        raw_server(drip) as port,
        Builders(node.chain, node.identity, allow_plaintext=True, timeouts=timeouts) as builders,
    ):
        redirect(node, uri=f"http://127.0.0.1:{port}")
        assert (await failure(node, lambda builder: builder.ingress.health(), builders)).code == "timeout"


async def test_builders_stay_usable_while_the_chain_is_down(node):
    task, _ = await node.select()
    await node.builders.builder(node.addresses[0])
    node.net.faults.endpoints_down = {0, 1}
    await asyncio.sleep(0.3)  # the cached height goes stale
    assert await node.builders.first(node.addresses, lambda b: b.fetch_input(task.facts)) == task.input
