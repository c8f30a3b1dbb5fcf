"""The Connect framing and the fetch loop, against answers that no honest Builder gives."""

import asyncio
import json
import random
import re
from contextlib import suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.network import US, call_mock, made_up_task
from verifier.errors import Unavailable
from verifier.network.builders.connect import decode_stream, encode_stream
from verifier.network.builders.objects import ObjectRef, RequestAuth
from verifier.network.convert import from_message
from verifier.network.errors import MAX_QUOTE, Advice, BuilderError, quote
from verifier.network.proto import nexus_pb2 as nexus
from verifier.protocol.messages import VerifyCommit, commit_key
from verifier.protocol.signatures import verify_signature

REF = ObjectRef.input(made_up_task().facts)
DATA = random.Random(0).randbytes(100_000)
COMMIT = VerifyCommit(
    chain_id="chain",
    task_id=REF.task_id,
    verify_round=1,
    verifier_operator_address=US.operator,
    service_authorization_nonce=7,
    expiry_height=9,
    commit_hash=bytes(32),
)
Frame = nexus.FetchTaskDataResponse


def end(**error):
    body = json.dumps({"error": error} if error else {}).encode()
    return b"\x02" + len(body).to_bytes(4) + body


def fetch(serve):
    """`serve` turns a request and its honest frames into the response's body."""
    requests = []

    def answer(http_request):
        request = nexus.FetchTaskDataRequest.FromString(http_request.content[5:])
        requests.append(request)
        start, stop = request.range.offset, request.range.offset + request.range.length
        header = Frame.Header(
            object_ref=request.object_ref, total_size_bytes=len(DATA), served_range=request.range
        )
        chunks = [
            Frame.Chunk(offset=at, data=DATA[at : min(at + 10_000, stop)], eof=at + 10_000 >= stop)
            for at in range(start, stop, 10_000)
        ]
        frames = [Frame(header=header), *(Frame(chunk=chunk) for chunk in chunks)]
        return httpx.Response(200, content=serve(request, frames))

    return call_mock(answer, lambda ingress: ingress.fetch(REF, len(DATA))), requests


def test_broken_fetch_resumes_and_signs_afresh():
    data, requests = fetch(lambda _, frames: encode_stream(frames[:4]))
    assert data == DATA
    assert [request.range.offset for request in requests] == [0, 30_000, 60_000, 90_000]
    proofs = [from_message(request.request_auth, RequestAuth) for request in requests]
    assert len({auth.request_nonce for auth in proofs}) == 4
    for auth in proofs:
        assert (auth.expiry_height, auth.requester_address) == (110, US.operator)
        assert verify_signature(US.key.public_key, auth.signing_digest(), auth.signature)


def test_refused_range_is_shortened():
    def serve(request, frames):
        return end(code="out_of_range") if request.range.length > 20_000 else encode_stream(frames) + end()

    assert fetch(serve)[0] == DATA
    with pytest.raises(BuilderError, match="out_of_range"):
        fetch(lambda *_: end(code="out_of_range"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda frames: frames.pop(0), "malformed"),
        (lambda frames: frames.pop(2), "gap"),
        (lambda frames: frames.pop(), "cut short"),
        (lambda frames: frames.insert(1, Frame(chunk=Frame.Chunk())), "empty"),
        (lambda frames: setattr(frames[0].header, "total_size_bytes", 2**40), "not 100,000"),
        (lambda frames: setattr(frames[0].header.object_ref, "task_id", "0x" + "11" * 32), "another object"),
        (lambda frames: setattr(frames[0].header.served_range, "offset", 1), "another object or range"),
        (lambda frames: setattr(frames[1].chunk, "eof", True), "eof"),
        (lambda frames: setattr(frames[-1].chunk, "data", DATA), "passes the end"),
    ],
)
def test_fetch_that_breaks_a_rule_is_refused(change, reason):
    def serve(_, frames):
        change(frames)
        return encode_stream(frames) + end()

    with pytest.raises(BuilderError, match=reason) as caught:
        fetch(serve)
    assert caught.value.advice is Advice.NEXT_BUILDER


@pytest.mark.parametrize(
    ("code", "advice", "attempts"),
    [
        ("unavailable", Advice.RETRY, 3),
        ("permission_denied", Advice.RETRY, 3),
        ("not_found", Advice.NEXT_BUILDER, 1),
        ("unauthenticated", Advice.NEXT_BUILDER, 1),
        ("invalid_argument", Advice.STOP, 1),
        ("unimplemented", Advice.SELF_RESCUE, 1),
        ("made\nup", Advice.NEXT_BUILDER, 1),
    ],
)
def test_errors_are_classified_and_safe_to_log(code, advice, attempts):
    bodies = []

    def answer(request):
        bodies.append(request.content)
        return httpx.Response(400, json={"code": code, "message": "\x1b[2J\n" * 1000})

    with pytest.raises(BuilderError) as caught:
        call_mock(answer, lambda ingress: ingress.submit_commit(COMMIT))
    assert (caught.value.advice, len(bodies), len(set(bodies))) == (advice, attempts, 1)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 2 * MAX_QUOTE


def test_acknowledgement_of_another_commit_is_refused():
    echo = nexus.SubmitVerifyCommitResponse(relay_accepted=True, commit_key="00" * 32).SerializeToString()
    with pytest.raises(BuilderError, match="another commit"):
        call_mock(lambda _: httpx.Response(200, content=echo), lambda ingress: ingress.submit_commit(COMMIT))


@pytest.mark.parametrize("prefix", ["0x", ""])
def test_acknowledgement_is_read_with_or_without_its_prefix(prefix):
    key = commit_key("chain", REF.task_id, 1, US.operator)
    echo = nexus.SubmitVerifyCommitResponse(
        relay_accepted=True,
        commit_key=prefix + key.hex(),
        verify_commit_signing_digest=prefix + COMMIT.signing_digest().hex(),
    )
    answer = httpx.Response(200, content=echo.SerializeToString())
    assert call_mock(lambda _: answer, lambda ingress: ingress.submit_commit(COMMIT)) is None


def test_every_hash_string_of_a_request_has_its_prefix():
    request = fetch(lambda _, frames: encode_stream(frames) + end())[1][0]
    ref = request.object_ref
    for text in (
        ref.task_hash,
        ref.session_id,
        ref.task_id,
        ref.content_hash,
        request.request_auth.body_digest,
    ):
        assert re.fullmatch("0x[0-9a-f]{64}", text)


@pytest.mark.parametrize(
    ("message", "advice"),
    [("upload already active", Advice.RETRY), ("the object was deleted", Advice.NEXT_BUILDER)],
)
def test_upload_that_conflicts_is_retried_only_while_our_own_is_open(message, advice):
    refusal = end(code="already_exists", message=f"NEXUS_DATA_CONFLICT: {message}")
    with pytest.raises(BuilderError) as caught:
        call_mock(lambda _: httpx.Response(200, content=refusal), lambda ingress: ingress.upload(REF, b"x"))
    assert caught.value.advice is advice


def test_compressed_answer_is_never_inflated():
    response = httpx.Response(200, headers={"Content-Encoding": "gzip"}, stream=httpx.ByteStream(b"x"))
    with pytest.raises(BuilderError, match="compressed"):
        call_mock(lambda _: response, lambda ingress: ingress.metadata(REF))


def read(data, step, limit=64):
    async def pieces():
        for start in range(0, len(data), step):
            yield data[start : start + step]

    async def run():
        return [message async for message in decode_stream(pieces(), limit)]

    return asyncio.run(run())


@given(st.lists(st.binary(max_size=60)), st.integers(1, 50))
def test_frames_survive_any_split(chunks, step):
    messages = [nexus.UploadTaskResultObjectRequest(chunk=chunk) for chunk in chunks]
    assert read(encode_stream(messages) + end(), step) == [
        message.SerializeToString() for message in messages
    ]


def test_oversized_frame_is_refused_from_its_prefix():
    with pytest.raises(Unavailable, match="4,294,967,295 bytes"):
        read(b"\x00\xff\xff\xff\xff", 5)


contents = st.binary(max_size=80) | st.sampled_from(
    [b"{}", b'{"error":{}}', b'{"error":1}', b"[" * 9999, b"null"]
)
framed = st.tuples(st.sampled_from([0, 0, 1, 2, 3]), contents).map(
    lambda frame: bytes([frame[0]]) + len(frame[1]).to_bytes(4) + frame[1]
)
streams = st.lists(framed | st.binary(max_size=9), max_size=5).map(b"".join)


@given(streams, st.integers(1, 9999))
def test_any_stream_gives_messages_or_our_own_error(data, step):
    with suppress(Unavailable):
        assert all(len(message) <= 64 for message in read(data, step))


@given(st.sampled_from([200, 200, 204, 302, 400, 500]), streams | contents, st.integers(0, 3))
def test_any_answer_is_a_builder_error(status, body, which):
    operations = [
        lambda ingress: ingress.fetch(REF, 10),
        lambda ingress: ingress.metadata(REF),
        lambda ingress: ingress.upload(REF, b"x"),
        lambda ingress: ingress.submit_commit(COMMIT),
    ]
    with pytest.raises(BuilderError):
        call_mock(lambda _: httpx.Response(status, content=body), operations[which])


@given(st.text(st.characters(), max_size=500))
def test_quoted_text_is_short_and_printable(text):
    assert quote(text).isprintable()
    assert len(quote(text)) <= MAX_QUOTE + 3
