"""Our dispatch streams against the devnet's Builders, whose HTTP/2 is Granian's and framing connectrpc's."""

import asyncio
import logging
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from support.network import made_up_task, raw_server, redirect
from support.waiting import until
from verifier.devnet.peers import Ballot
from verifier.devnet.serving import self_signed
from verifier.network.builders import candidacy as candidacy_module
from verifier.network.builders import inbox, link
from verifier.network.builders.candidacy import Candidacy, try_binding
from verifier.network.builders.directory import Builders
from verifier.network.builders.ingress import Timeouts
from verifier.network.convert import to_message
from verifier.network.errors import BuilderError
from verifier.network.hedge import cancel
from verifier.network.proto import dispatch_pb2 as wire
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    for module, names in (
        (link, ("FIRST_PAUSE", "LONGEST_PAUSE", "REFUSED_PAUSE")),
        (inbox, ("RETRY_SECONDS",)),
        (candidacy_module, ("SET_SECONDS", "UPKEEP_SECONDS")),
    ):
        for name in names:
            monkeypatch.setattr(module, name, 0.05)


@asynccontextmanager
async def listening(node, builders=None):
    """A running Candidacy, with its announcements in `.heard`."""
    candidacy = Candidacy(node.chain, builders or node.builders)
    candidacy.heard = []

    async def collect():
        async for announcement in candidacy.announcements():
            candidacy.heard.append(announcement)

    tasks = [asyncio.create_task(job) for job in (candidacy.run(), collect())]
    try:
        yield candidacy
        assert not any(task.done() for task in tasks)
    finally:
        await cancel(*tasks)


@pytest.fixture
async def us(node):
    async with listening(node) as candidacy:
        await until(lambda: len(candidacy.bound) == 3)
        yield candidacy


async def announce(node):
    """A new Task's round, once its window is drawn."""
    task_id = node.net.submit(made_up_task())
    await node.step(1 + node.net.params.delta_w_blocks)
    return node.net.chain.round(task_id, 1)


def announcers(candidacy, round_):
    return sorted(item.builder for item in candidacy.heard if item.task_id == round_.facts.task_id)


def raise_hand(node, candidacy, round_):
    candidacy.raise_hand(Ballot(round_, node.operator).handraise(node.net.chain), round_.clock.proposal_close)


def hands(node):
    return [builder.streams.counts["verifier_handraise"] for builder in node.net.builders]


def session(node):
    return node.net.builders[0].streams.sessions.get(node.operator.address)


async def settle(node):
    """Wait until the first Builder's frames so far have been handled."""
    await until(lambda: session(node) and session(node).acknowledged == session(node).sent)


async def test_announcement_hand_selection_and_notice_go_through_every_builder(node, us):
    peers = [node.net.add_peer().address for _ in range(2)]
    round_ = await announce(node)
    await until(lambda: announcers(us, round_) == sorted(node.addresses))
    facts, first = round_.facts, us.heard[0]
    assert (first.model_id, first.task_hash, first.worker) == (
        facts.model_id,
        facts.task_hash,
        facts.worker_address,
    )

    raise_hand(node, us, round_)
    await until(lambda: hands(node) == [1, 1, 1])
    await node.step(round_.clock.selection - node.net.height)
    assert round_.attesters
    assert set(round_.selected) == {node.operator.address, *peers}

    us.notify_result(facts, round_.commit_deadline)
    await until(lambda: all(one.streams.counts["verify_result_submitted"] for one in node.net.builders))
    assert not any(builder.streams.refusals for builder in node.net.builders)
    assert [builder.streams.counts["binding"] for builder in node.net.builders] == [1, 1, 1]


async def test_task_announced_while_we_were_away_is_heard_after_binding(node):
    round_ = await announce(node)
    async with listening(node) as us:
        await until(lambda: len(announcers(us, round_)) == 3)


@pytest.mark.parametrize("how", ["ended", "reset"])
async def test_cut_stream_comes_back_and_sends_the_hand_raised_meanwhile(node, us, how):
    round_, builder = await announce(node), node.net.builders[0]
    await until(lambda: len(us.heard) == 3)
    builder.faults.no_stream, builder.faults.down = True, how == "reset"
    builder.streams.cut()
    await until(lambda: builder.address in us.problems)
    assert us.connected
    raise_hand(node, us, round_)
    await until(lambda: hands(node) == [0, 1, 1])
    node.net.heal()
    await until(lambda: hands(node) == [1, 1, 1] and not us.problems)


async def test_only_an_unacknowledged_hand_is_sent_again_and_only_until_it_expires(node, us):
    round_, (deaf, sound, _) = await announce(node), node.net.builders
    await until(lambda: len(us.heard) == 3)
    deaf.faults.ignores_acks = True
    raise_hand(node, us, round_)
    await until(lambda: hands(node) == [1, 1, 1])
    for builder in (deaf, sound):
        builder.streams.cut()
    await until(lambda: hands(node)[0] == 2 and sound.streams.counts["binding"] == 2)

    await node.step(round_.clock.proposal_close + 1 - node.net.height)
    await until(lambda: not us._outbox)
    deaf.streams.cut()
    await until(lambda: deaf.streams.counts["binding"] == 3 and not us.problems)
    assert hands(node) == [2, 1, 1] and not deaf.streams.refusals


async def test_notice_of_the_selection_ends_the_sending_of_a_hand(node, us):
    deaf = node.net.builders[0]
    deaf.faults.ignores_acks = True
    for _ in range(2):
        node.net.add_peer()
    round_ = await announce(node)
    await settle(node)
    us.raise_hand(Ballot(round_, node.operator).handraise(node.net.chain), until=10**6)
    await until(lambda: hands(node) == [1, 1, 1])
    await node.step(round_.clock.selection - node.net.height)
    await settle(node)
    deaf.streams.cut()
    await until(lambda: deaf.streams.counts["binding"] == 2)
    await settle(node)
    assert hands(node) == [1, 1, 1] and not deaf.streams.refusals


async def test_builder_that_was_behind_is_given_the_hand_again_when_it_announces(node, us):
    late = node.net.builders[0]
    late.faults.lag_blocks = node.net.params.delta_w_blocks + 1
    round_ = await announce(node)
    await until(lambda: len(us.heard) == 2)
    raise_hand(node, us, round_)
    await until(lambda: late.streams.refusals and not us._links[late.address]._pending)
    await node.step()
    await until(lambda: hands(node) == [1, 1, 1])


async def test_silent_stream_is_given_up_and_opened_again(node):
    builder = node.net.builders[0]
    async with (
        Builders(node.chain, node.identity, timeouts=Timeouts(stall=60, probe=0.1)) as builders,
        listening(node, builders) as us,
    ):
        await until(lambda: builder.address in us.bound)
        builder.faults.silent_stream = True
        await until(lambda: builder.address in us.problems and us.problems[builder.address].code == "timeout")
        round_ = await announce(node)
        node.net.heal()
        await until(lambda: builder.address in announcers(us, round_))


async def test_probes_are_echoed_while_an_announcement_waits_for_the_chain(node):
    builder = node.net.builders[0]
    builder.streams.probe_seconds = 0.25
    async with listening(node) as us:
        await until(lambda: len(us.bound) == 3)
        node.net.faults.endpoints_down = set(range(len(node.net.chain_urls)))
        builder.rotate_key()  # so that its next message needs the chain
        task_id, held = node.net.submit(made_up_task()), session(node)
        node.net.step()
        echoes = held.echoes
        await until(lambda: held.echoes >= echoes + 4)
        assert (held.sent, held.acknowledged) == (1, 0)
        node.net.heal()
        await until(lambda: builder.address in announcers(us, node.net.chain.round(task_id, 1)))


async def test_flood_from_one_builder_costs_nothing_on_the_others(node, us, caplog):
    flooder = node.net.builders[0]
    flooder.faults.flood_rate = 100_000
    await until(lambda: session(node).sent > 2 * link.MAX_UNCHECKED)
    round_ = await announce(node)
    await until(lambda: set(announcers(us, round_)) >= set(node.addresses[1:]))
    raise_hand(node, us, round_)
    await until(lambda: hands(node) == [1, 1, 1])
    assert {item.task_id for item in us.heard} == {round_.facts.task_id}
    assert flooder.streams.counts["binding"] == 1
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) == 1


async def test_replayed_announcement_is_acknowledged_but_heard_once(node, us):
    builder = node.net.builders[0]
    builder.faults.ignores_acks = True
    round_ = await announce(node)
    for binding in (2, 3):
        await settle(node)
        builder.streams.cut()
        await until(lambda: builder.streams.counts["binding"] == binding)  # noqa: B023
    await settle(node)
    assert session(node).sent == 1
    assert announcers(us, round_).count(builder.address) == 1


async def test_evicted_stream_says_why_and_waits_before_it_returns(node, us, monkeypatch, caplog):
    monkeypatch.setattr(link, "LONGEST_PAUSE", 600)
    monkeypatch.setattr(link, "REFUSED_PAUSE", 600)
    builder = node.net.builders[0]
    await try_binding(node.builders, builder.address)
    await until(lambda: builder.address in us.problems)
    assert us.problems[builder.address].code == "aborted"
    assert "another process" in caplog.text
    round_ = await announce(node)
    await until(lambda: len(announcers(us, round_)) == 2)
    assert builder.streams.counts["binding"] == 2


async def test_trial_binding_leaves_the_announcements_for_the_node(node):
    round_ = await announce(node)
    await try_binding(node.builders, node.addresses[0])
    async with listening(node) as us:
        await until(lambda: len(announcers(us, round_)) == 3)


@pytest.mark.parametrize(
    "change", [{"key": SigningKey()}, {"nonce": 2}, {"chain_id": "another"}], ids=["key", "nonce", "chain"]
)
async def test_binding_under_a_wrong_key_or_chain_is_refused(node, change):
    node.builders.identity = replace(node.identity, **change)
    with pytest.raises(BuilderError, match="unauthenticated: DISPATCH_STREAM_BINDING_INVALID"):
        await try_binding(node.builders, node.addresses[0])


async def test_wrong_pin_fails_before_any_byte_of_the_stream(node, tmp_path):
    received = []

    async def record(reader, _):
        received.append(await reader.read(100))

    impostor = self_signed(tmp_path / "impostor.pem")
    impostor.context.set_alpn_protocols(["h2"])
    async with raw_server(record, impostor.context) as port:
        right = redirect(node, uri=f"https://127.0.0.1:{port}")
        async with listening(node) as us:
            await until(lambda: us.problems and getattr(us.problems.get(right.operator), "code", "") == "pin")
            assert not any(received)
            redirect(node, uri=right.uri)  # the descriptor is read again for each connection
            await until(lambda: len(us.bound) == 3)


@pytest.mark.parametrize(
    ("protocol", "answer", "reason"),
    [
        ("http/1.1", b"", "does not offer HTTP/2"),
        ("h2", b"", "closed the connection"),
        ("h2", bytes.fromhex("000004010500000001ffffffff"), "not valid HTTP/2"),
        ("h2", bytes.fromhex("0000010105000000018d"), "unimplemented: HTTP status 404"),
        ("h2", bytes.fromhex("00000403000000000100000007"), "HTTP/2 code 7"),
    ],
    ids=range(5),
)
async def test_server_that_serves_no_stream_is_named_for_it(node, tmp_path, protocol, answer, reason):
    async def reply(reader, writer):
        await reader.read(100)
        if answer:
            writer.write(bytes.fromhex("000000040000000000") + answer)  # after an empty SETTINGS frame
            await reader.read()

    server = self_signed(tmp_path / "server.pem")
    server.context.set_alpn_protocols([protocol])
    async with raw_server(reply, server.context) as port:
        redirect(node, uri=f"https://127.0.0.1:{port}", tls_pubkey_hash=server.pin)
        with pytest.raises(BuilderError, match=reason):
            await try_binding(node.builders, node.addresses[0])


async def test_announcement_counts_under_the_current_or_previous_key_only(node):
    builder, rounds = node.net.builders[0], []
    for _ in range(2):
        rounds.append(await announce(node))
        builder.rotate_key()
    rounds.append(await announce(node))
    async with listening(node) as us:
        await settle(node)
        await until(lambda: builder.address in announcers(us, rounds[2]))
        assert [builder.address in announcers(us, round_) for round_ in rounds] == [False, True, True]


async def test_message_that_fails_a_check_is_acknowledged_and_dropped(node, us):
    builder, other = node.net.builders[:2]
    builder.faults.never_had_data = True
    round_ = await announce(node)
    good, key = builder.streams.announcement(round_), builder.identity.key
    for bad in (
        good.signed_with(SigningKey()),
        good.replace(verify_round=0).signed_with(key),
        good.replace(task_id=b"short").signed_with(key),
        good.replace(binding=good.binding.replace(chain_id="another")).signed_with(key),
        good.replace(binding=good.binding.replace(service_authorization_nonce=0)).signed_with(key),
        good.replace(binding=good.binding.replace(service_authorization_nonce=9)).signed_with(key),
        good.replace(service_signature=bytes(100_000)),
        other.streams.announcement(round_),
    ):
        session(node).send(open_verify=to_message(bad, wire.OpenVerifyV1))
    session(node).send(offer=b"\xff" * 500_000)  # for a Worker, and more than HTTP/2's first window
    session(node).send()  # a kind that a later wire may add
    await settle(node)
    assert builder.address not in announcers(us, round_)
    session(node).send(open_verify=to_message(good, wire.OpenVerifyV1))
    await until(lambda: builder.address in announcers(us, round_))
    assert builder.streams.counts["binding"] == 1


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        ({"cursor": 2, "offer": b""}, "cursor 2, not 1"),
        ({"cursor": 1, "keepalive": {"sent_at_ms": 1}}, "cursor 1, not 0"),
        ({"ack": {"acked_cursor": 1}}, "we have sent 0"),
        ({"stream_nonce": bytes(32), "ack": {}}, "another stream"),
        ({"cursor": 1, "offer": bytes(1 << 20)}, "the limit is 1,048,576"),
    ],
    ids=range(5),
)
async def test_frame_out_of_place_ends_only_that_stream(node, us, caplog, frame, reason):
    session(node).put(**frame)
    await until(lambda: node.net.builders[0].streams.counts["binding"] == 2)
    assert reason in caplog.text
    assert [builder.streams.counts["binding"] for builder in node.net.builders[1:]] == [1, 1]


async def test_builder_whose_key_is_revoked_is_dropped(node, monkeypatch):
    monkeypatch.setattr(inbox, "KEY_SECONDS", 0.05)
    monkeypatch.setattr(link, "KEY_SECONDS", 0.05)
    address = node.addresses[0]
    async with listening(node) as us:
        await until(lambda: address in us.bound)
        node.net.chain.hub.builders[address].revoked_height = node.net.height
        await node.step()
        await until(lambda: address in us.problems and us.problems[address].code == "key")
        round_ = await announce(node)
        await until(lambda: announcers(us, round_) == sorted(node.addresses[1:]))


async def test_our_rotation_binds_again_under_the_new_key(node, us):
    key, hub = SigningKey(), node.net.chain.hub
    hub.replace_key(hub.nodes[node.operator.address], key.public_key)
    await until(lambda: [problem.code for problem in us.problems.values()] == ["unauthenticated"] * 3)
    node.builders.identity = replace(node.identity, key=key, nonce=2)
    await until(lambda: len(us.bound) == 3)
    assert session(node).key_nonce == 2
    task, _ = await node.select()
    assert await node.builders.call(node.addresses[0], lambda one: one.fetch_input(task.facts)) == task.input


async def test_streams_follow_the_builder_set_and_outlast_a_departure(node, monkeypatch):
    first, second, third = node.addresses
    node.net.seat_builders([0, 1])
    await node.step(2)
    async with listening(node) as us:
        await until(lambda: us.bound == (first, second))
        node.net.seat_builders([1, 2])
        await node.step(2)
        await until(lambda: us.bound == (first, second, third))
        monkeypatch.setattr(candidacy_module, "DEPARTED_SECONDS", 0)
        await until(lambda: us.bound == (second, third) and not node.net.builders[0].bound)
