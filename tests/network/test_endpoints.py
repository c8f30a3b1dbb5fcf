"""Endpoints that lag, lie, forget, want a password or break: the devnet's, and scripted ones."""

import asyncio
import logging
import ssl
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from support.network import raw_server
from support.waiting import PATIENCE_SECONDS, until
from verifier.errors import BadInput, Unavailable
from verifier.network.chain import rest, views
from verifier.network.chain.client import Chain
from verifier.network.errors import Malformed
from verifier.network.http import chain_tls, public_tls

pytestmark = pytest.mark.anyio
TASK_ID = bytes(32)


@pytest.fixture(autouse=True)
def eager_survey(monkeypatch):
    monkeypatch.setattr(rest, "SURVEY_SECONDS", 0)


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine does not make a healthy endpoint look silent."""
    monkeypatch.setattr(rest, "SECOND_OPINION_SECONDS", PATIENCE_SECONDS)


async def poll_until(chain, holds):
    """Every height that was believed meanwhile."""
    seen = []
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (seen and holds(seen[-1])):
            seen.append((await chain.latest_block()).height)
            await asyncio.sleep(0.001)
    return seen


def restarted(node, urls=None):
    return Chain(urls or node.net.chain_urls, node.net.chain_id, timeout=60, firm_seconds=0)


async def test_restart_beside_a_lagging_endpoint_still_finds_the_duty(node, patient):
    await node.step(5)
    task, _ = await node.select()
    for _ in range(2):
        await asyncio.sleep(0.02)  # no chain makes blocks faster than this
        node.net.step()
    node.net.endpoints[0].lag_blocks = 5
    async with restarted(node) as chain:
        assert (await chain.task(task.facts.task_id)).verifiers(1)
        assert len(await chain.active_tasks(node.operator.address)) == 1
        await poll_until(chain, lambda height: height == node.net.height and chain.endpoint_problems())
        [problem] = chain.endpoint_problems().values()
        assert f"lags at height {node.net.height - 5}" in problem


async def test_row_from_any_endpoint_beats_an_absence(node, patient):
    task, _ = await node.select()
    first, second = node.net.endpoints
    for forgetful, other in ((first, second), (second, first)):
        forgetful.forgetful, other.forgetful = True, False
        assert await node.chain.task_facts(task.facts.task_id, 1) == task.facts
        assert len(await node.chain.active_tasks(node.operator.address)) == 1


async def test_slow_endpoint_is_waited_for_when_the_quick_one_forgets(node, monkeypatch):
    monkeypatch.setattr(rest, "SECOND_OPINION_SECONDS", 0.1)
    task, _ = await node.select()
    slow, quick = node.net.endpoints
    slow.delay_seconds, quick.forgetful = 0.4, True
    monkeypatch.setattr(rest, "HEDGE_SECONDS", PATIENCE_SECONDS)
    async with restarted(node) as chain:
        await chain.latest_block()
        monkeypatch.setattr(rest, "HEDGE_SECONDS", 0)
        assert await chain.task(task.facts.task_id)


@pytest.mark.parametrize("liar", [0, 1])
@pytest.mark.parametrize("offset", [1_000_000, 30, -30])
async def test_false_height_is_found_out_and_forgiven(node, liar, offset):
    await node.step(40)
    task, _ = await node.select()
    async with restarted(node) as chain:
        await chain.latest_block()
        node.net.endpoints[liar].height_offset = offset
        seen = await poll_until(chain, lambda _: chain.endpoint_problems())
        assert {*seen, chain.firm_height} == {node.net.height}
        assert await chain.task(task.facts.task_id)
        node.net.heal()
        await poll_until(chain, lambda _: not chain.endpoint_problems())


async def test_height_falls_when_the_first_endpoint_lied_from_the_start(node):
    node.net.endpoints[0].height_offset = 1_000_000
    async with restarted(node) as chain:
        await poll_until(chain, lambda height: height == node.net.height == chain.firm_height)


async def test_only_endpoint_serves_rows_while_it_lies_about_its_height(node):
    task, _ = await node.select()
    async with restarted(node, node.net.chain_urls[:1]) as chain:
        await chain.latest_block()
        node.net.endpoints[0].height_offset = 1_000_000
        with pytest.raises(Unavailable, match="does not show that block"):
            await chain.latest_block()
        assert (await chain.height(), chain.firm_height) == (node.net.height, node.net.height)
        assert await chain.task(task.facts.task_id)


async def test_reset_is_known_by_a_blocks_hash_and_a_lag_is_not_one(node):
    await node.step(10)
    block = await node.chain.latest_block()
    assert await node.chain.has_block(block.height, block.hash) is True
    for endpoint in node.net.endpoints:
        endpoint.lag_blocks = 5
    assert await node.chain.has_block(block.height, block.hash) is None
    node.net.heal()
    node.net.reset()
    node.net.step(block.height)
    assert await node.chain.has_block(block.height, block.hash) is False


async def test_password_works_and_never_shows(node, caplog):
    caplog.set_level(logging.DEBUG)
    endpoint = node.net.endpoints[0]
    endpoint.password = "s3cret/@ word"
    async with restarted(node, [endpoint.url.replace("://", "://operator:s3cret%2F%40%20word@")]) as chain:
        assert await chain.bond(node.operator.address)
        endpoint.password = "another"
        with pytest.raises(Unavailable, match="401: check its password") as caught:
            await chain.latest_block()
        assert "s3cret" not in f"{caught.value} {chain.endpoint_problems()} {caplog.text}"


async def test_ca_file_is_trusted_beside_the_public_authorities(tmp_path):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 418 \r\nContent-Length: 0\r\n\r\n")

    ca_file, tls = tmp_path / "ca.pem", private_authority(tmp_path)
    ca_file.write_bytes(b"\xef\xbb\xbf# Ours\r\n" + ca_file.read_bytes().replace(b"\n", b"\r\n"))
    assert chain_tls(ca_file).cert_store_stats()["x509"] == public_tls().cert_store_stats()["x509"] + 1
    async with raw_server(answer, tls) as port:
        for trusted, outcome in ((None, "CERTIFICATE_VERIFY_FAILED"), (ca_file, "418")):
            async with Chain([f"https://127.0.0.1:{port}"], ca_file=trusted, timeout=60) as chain:
                with pytest.raises(Unavailable, match=outcome):
                    await chain.latest_block()
    for text in ("", "-----BEGIN CERTIFICATE-----\nnot one\n"):
        ca_file.write_text(text)
        with pytest.raises(BadInput, match="no certificate"):
            chain_tls(ca_file)


def private_authority(folder):
    """A server's context for 127.0.0.1, whose certificate is written to ca.pem."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=ours")
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, SHA256())
    )
    (folder / "ca.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    (folder / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return context


class Endpoints:
    """Each host answers from its own height. A function or an exception takes the place of its answers."""

    def __init__(self, **heights):
        self.heights, self.chain_ids, self.instead, self.queried = heights, {}, {}, []
        urls = [f"https://user:s3cret@{name}.invalid/s3cret-path?key=s3cret-key" for name in heights]
        self.chain = Chain(urls, "ours", timeout=60, transport=httpx.MockTransport(self.answer))

    async def answer(self, request):
        name = request.url.host.partition(".")[0]
        height, instead = self.heights[name], self.instead.get(name)
        if "/blocks/" not in request.url.path:
            self.queried.append(name)
        if instead == "silence":
            await asyncio.Event().wait()
        if isinstance(instead, Exception):
            raise instead
        if "/blocks/" in request.url.path:
            made = datetime.fromtimestamp(height, UTC).strftime("%Y-%m-%dT%H:%M:%S.123456789Z")
            header = {"chain_id": self.chain_ids.get(name, "ours"), "time": made, "height": str(height)}
            block_id = {"hash": b64encode(bytes(32)).decode()}
            return httpx.Response(200, json={"block_id": block_id, "block": {"header": header}})
        return instead(request) if instead else task_at(height)


def task_at(height):
    document = {"task": {"terminal": {"task_finality_height": str(height)}}}
    return httpx.Response(200, json=document, headers={"grpc-metadata-x-cosmos-block-height": str(height)})


def not_found(_):
    return httpx.Response(404, json={"code": 5, "message": "not found"})


async def endless():
    while True:
        yield bytes(1 << 20)


@pytest.mark.parametrize(
    "fault",
    [
        "silence",
        httpx.ConnectError("refused"),
        ValueError("a library's own complaint"),
        not_found,
        lambda _: task_at(3),  # a stale node behind the same address
        lambda _: httpx.Response(404, text="<html>a proxy's page</html>"),
        lambda _: httpx.Response(503, json={"code": 14, "message": "catching up"}),
        lambda _: httpx.Response(200, json={"task": {"active": 1}}),
        lambda _: httpx.Response(200, content=endless()),
    ],
)
async def test_failing_endpoint_is_passed_over_and_not_asked_first_again(fault, patient):
    endpoints = Endpoints(first=5, second=5)
    endpoints.instead["first"] = fault
    assert (await endpoints.chain.task(TASK_ID)).settled_height == 5
    endpoints.queried.clear()
    await endpoints.chain.task(TASK_ID)
    assert endpoints.queried == ["second"]


async def test_errors_that_repeat_the_request_name_no_secret():
    def echo(request):
        message = f"{request.url} {request.headers['authorization']} s3cret"
        return httpx.Response(500, json={"code": 13, "message": message})

    endpoints = Endpoints(first=5, second=5)
    endpoints.instead = {
        "first": echo,
        "second": OSError("https://second.invalid/s3cret-path?key=s3cret-key"),
    }
    with pytest.raises(Unavailable, match=r"first\.invalid: code 13.*second\.invalid") as caught:
        await endpoints.chain.task(TASK_ID)
    assert "s3cret" not in str(caught.value)
    assert b64encode(b"user:s3cret").decode() not in str(caught.value)


async def test_path_and_query_of_an_endpoint_go_with_every_request_and_into_no_log(caplog):
    def record(request):
        asked.append(str(request.url))
        return httpx.Response(200, json={"balance": {"amount": "7"}})

    caplog.set_level(logging.DEBUG)
    endpoints, asked = Endpoints(only=5), []
    endpoints.instead["only"] = record
    assert await endpoints.chain.balance("us", "ibc/a b") == 7
    route = "/cosmos/bank/v1beta1/balances/us/by_denom"
    assert asked == [f"https://only.invalid/s3cret-path{route}?key=s3cret-key&denom=ibc%2Fa%20b"]
    assert "s3cret" not in caplog.text


async def test_endpoint_of_another_chain_is_never_queried():
    endpoints = Endpoints(first=900, second=5)
    endpoints.chain_ids["first"] = "theirs"
    await endpoints.chain.task(TASK_ID)
    assert (endpoints.queried, (await endpoints.chain.latest_block()).height) == (["second"], 5)


async def test_lagging_endpoint_serves_when_it_is_the_last():
    endpoints = Endpoints(first=50, second=40)
    assert (await endpoints.chain.task(TASK_ID)).settled_height == 50
    endpoints.instead["first"] = httpx.ConnectError("refused")
    assert (await endpoints.chain.task(TASK_ID)).settled_height == 40
    assert (await endpoints.chain.latest_block()).height == 40


async def test_stuck_endpoint_that_still_answers_is_left():
    endpoints = Endpoints(first=50, second=60)
    await poll_until(endpoints.chain, lambda height: height == 60)
    assert (await endpoints.chain.task(TASK_ID)).settled_height == 60


async def test_silent_fallback_does_not_hold_up_an_absence(monkeypatch):
    monkeypatch.setattr(rest, "SECOND_OPINION_SECONDS", 0.01)
    endpoints = Endpoints(first=5, second=5)
    endpoints.instead = {"first": not_found, "second": "silence"}
    async with asyncio.timeout(30):  # half of the time that a request may take
        assert await endpoints.chain.task(TASK_ID) is None


@pytest.mark.parametrize("first_code", [0, 13])
async def test_transaction_goes_to_every_endpoint_and_one_acceptance_is_enough(first_code, patient):
    def result(code):
        return lambda _: httpx.Response(200, json={"tx_response": {"codespace": "sdk", "code": code}})

    endpoints = Endpoints(first=5, second=5, third=5)
    endpoints.instead = {"first": result(first_code), "second": result(0), "third": result(32)}
    assert await endpoints.chain.broadcast(b"signed") == views.TransactionResult(codespace="sdk")
    await until(lambda: sorted(endpoints.queried) == ["first", "second", "third"])


async def test_pages_are_followed_but_not_for_ever():
    row = {"task_id": "11" * 32, "task_phase": "TASK_PHASE_COMMITTING", "model_id": "22" * 32}
    following = {None: "a+/=", "a+/=": ""}

    def page(request):
        token = following[request.url.params.get("page.page_token")]
        return httpx.Response(
            200, json={"tasks": [row | {"profile_version": 1}], "page": {"next_page_token": token}}
        )

    endpoints = Endpoints(only=5)
    endpoints.instead["only"] = page
    assert len(await endpoints.chain.active_tasks("us")) == 2
    following["a+/="] = "a+/="
    with pytest.raises(Malformed, match="goes on"):
        await endpoints.chain.active_tasks("us")


async def test_later_pages_are_read_at_the_first_pages_height_and_none_is_left_out():
    def page(request):
        height = int(request.headers.get("x-cosmos-block-height", endpoints.heights["only"]))
        endpoints.heights["only"] += 5
        number, _, pinned = request.url.params.get("page.page_token", f"0@{height}").partition("@")
        if int(pinned) != height:
            return httpx.Response(400, json={"code": 3, "message": "the token is for another height"})
        if number == lost:
            return not_found(request)
        report = {"verifier_operator_address": number, "unavailable_task_builder_bitmap": "Bw=="}
        token = f"{int(number) + 1}@{height}" if number != "2" else ""
        document = {"reports": [report | {"report_height": "1"}], "page": {"next_page_token": token}}
        return httpx.Response(200, json=document, headers={"x-cosmos-block-height": str(height)})

    endpoints, lost = Endpoints(only=5), None
    endpoints.instead["only"] = page
    reports = await endpoints.chain.reports(TASK_ID, 1)
    assert [report.verifier_operator_address for report in reports] == ["0", "1", "2"]
    lost = "2"
    with pytest.raises(Unavailable, match="the rest of"):
        await endpoints.chain.reports(TASK_ID, 1)


@pytest.mark.parametrize(
    "url",
    [
        "user:s3cret@localhost:1317",
        "https://",
        "http://user:s3cret@a.invalid:99999",
        "http://\n",
        "https://user:123/s3cret@a.invalid",
        "https://user:s3cret#1@a.invalid",
        "https://user:a@s3cret/b@a.invalid",
    ],
)
def test_bad_endpoint_is_bad_input_and_is_not_repeated(url):
    with pytest.raises(BadInput) as caught:
        Chain([url])
    assert "s3cret" not in str(caught.value)
