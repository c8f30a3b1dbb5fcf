"""The manifest download. The resolver is a stand-in, and the only socket opened is to our own server."""

import ssl

import httpx
import pytest

from support.network import raw_server
from verifier.devnet.serving import self_signed
from verifier.errors import Unavailable
from verifier.models.manifest import manifest_hash
from verifier.network import manifests
from verifier.network.manifests import fetch_manifest

pytestmark = pytest.mark.anyio
MANIFEST, PUBLIC, URI = b'{"manifest_version":4}', "93.184.216.34", "https://models.invalid/m.json"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VERIFIER_CACHE", str(tmp_path))


class Web:
    def __init__(self, *responses, **hosts):
        self.responses, self.hosts, self.requests = list(responses), hosts, []

    async def resolve(self, host, _):
        return self.hosts.get(host.partition(".")[0], [PUBLIC])

    def answer(self, request):
        self.requests.append(request)
        if isinstance(response := self.responses.pop(0), Exception):
            raise response
        return response

    def fetch(self, *uris, **options):
        transport = httpx.MockTransport(self.answer)
        return fetch_manifest(
            manifest_hash(MANIFEST), uris, resolve=self.resolve, transport=transport, **options
        )


def found(content=MANIFEST):
    return httpx.Response(200, content=content)


def moved(location):
    return httpx.Response(302, headers={"Location": location})


async def test_download_goes_to_the_checked_address_and_is_cached():
    web = Web(moved("/other"), httpx.ConnectError("refused"), found(), models=[PUBLIC, "2606:2800:220::1"])
    assert await web.fetch(URI) == MANIFEST
    assert [str(request.url) for request in web.requests] == [
        f"https://{PUBLIC}/m.json",
        f"https://{PUBLIC}/other",
        "https://[2606:2800:220::1]/other",
    ]
    names = {(request.headers["host"], request.extensions["sni_hostname"]) for request in web.requests}
    assert names == {("models.invalid", "models.invalid")}
    assert await Web().fetch() == MANIFEST


async def test_wrong_bytes_lead_to_the_next_source():
    web = Web(found(MANIFEST + b"\n"), found())
    assert await web.fetch(URI, "ipfs://cid/m.json", ipfs_gateway="https://gateway.invalid/") == MANIFEST
    assert web.requests[1].url.path == "/ipfs/cid/m.json"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
        *("::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "ff02::1"),
    ],
)
async def test_private_address_is_refused_on_every_hop(address):
    web = Web(moved("https://inside.invalid/"), inside=[PUBLIC, address])
    with pytest.raises(Unavailable, match="not a public host"):
        await web.fetch(URI)
    assert len(web.requests) == 1


async def endless():
    while True:
        yield bytes(1 << 20)


@pytest.mark.parametrize(
    ("responses", "reason"),
    [
        (lambda: [moved("http://models.invalid/")], "only https"),
        (lambda: [moved("https://user:word@models.invalid/")], "without a password"),
        (lambda: [moved("/again") for _ in range(4)], "more than 3 redirects"),
        (lambda: [found(endless())], "longer than 4,194,304"),
        (lambda: [httpx.Response(404)], "404"),
        (lambda: [found(b"other")], "do not hash"),
    ],
)
async def test_bad_source_is_refused_with_its_cause(responses, reason):
    with pytest.raises(Unavailable, match=reason):
        await Web(*responses()).fetch(URI)


@pytest.mark.parametrize("uri", ["", "file:///m.json", "https://", "ipfs://cid", "https://xn--/\n"])
async def test_unusable_uri_sends_nothing(uri):
    with pytest.raises(Unavailable, match="give it as a local file"):
        await Web().fetch(uri)


async def test_tls_is_verified_for_the_name_and_not_the_address(tmp_path, monkeypatch):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(MANIFEST), MANIFEST))

    async def resolve(*_):
        return ["127.0.0.1"]

    def fetch(host):
        transport = httpx.AsyncHTTPTransport(verify=ssl.create_default_context(cadata=certificate.pem))
        uris = [f"https://{host}:{port}/"]
        return fetch_manifest(manifest_hash(MANIFEST), uris, resolve=resolve, transport=transport)

    certificate = self_signed(tmp_path / "server.pem", names_host=True)
    async with raw_server(answer, certificate.context) as port:
        with pytest.raises(Unavailable, match="not a public host"):
            await fetch("127.0.0.1")
        monkeypatch.setattr(manifests, "is_public", lambda address: address == "127.0.0.1")
        with pytest.raises(Unavailable, match="Hostname mismatch"):
            await fetch("models.invalid")
        assert await fetch("127.0.0.1") == MANIFEST
