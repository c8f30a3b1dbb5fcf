"""TLS and the login, in front of nats-server.

The real network checks a node's login in an auth callout, which nats-server has only from 2.10. So this
proxy makes the same checks itself, then passes every byte through as a user with a node's permissions.
"""

import asyncio
import json
import secrets
from base64 import b32decode, urlsafe_b64decode, urlsafe_b64encode
from collections import deque
from contextlib import suppress
from typing import Any

from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey

from verifier.devnet.bus.server import NatsServer
from verifier.devnet.chain.hub import Hub
from verifier.devnet.chain.rules import Refused, demand
from verifier.devnet.serving import HOST, Certificate
from verifier.network.convert import decode, from_message
from verifier.network.envelope import CLOCK_SKEW_MS, unix_ms
from verifier.network.errors import Malformed
from verifier.network.identity import Participant
from verifier.network.login import NatsUserBinding, nkey_text
from verifier.network.proto.bus_pb2 import NatsUserBindingV1

_TOKEN_PREFIX = "trueopen-nub1."
_MAX_BINDING_BYTES = 1024
_CREDENTIALS = "jwt", "sig", "auth_token"


def _unpadded(text: str) -> bytes:
    demand("=" not in text, "base64url must have no padding")
    return urlsafe_b64decode(text + "==")


class Gate:
    def __init__(self, hub: Hub, server: NatsServer, certificate: Certificate) -> None:
        self.certificate = certificate
        self.logins: deque[str] = deque(maxlen=100)  # operators, the latest last
        self.refusals: deque[str] = deque(maxlen=100)  # the causes, which a client is never told
        self.account_key = nkey_text(b"\x00", secrets.token_bytes(32))
        parts = b'{"typ":"JWT","alg":"ed25519-nkey"}', b'{"name":"sentinel"}', secrets.token_bytes(64)
        self.sentinel_jwt = ".".join(urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
        self._hub, self._server = hub, server
        self._sessions: dict[asyncio.Task[Any] | None, asyncio.StreamWriter] = {}

    async def session(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._sessions[asyncio.current_task()] = writer
        try:
            with suppress(OSError, ValueError):  # either side may leave at any point
                if self._server.port:
                    await self._pass_through(reader, writer)
        finally:
            writer.close()
            del self._sessions[asyncio.current_task()]

    async def close(self) -> None:
        for writer in self._sessions.values():
            writer.transport.abort()
        await asyncio.gather(*filter(None, self._sessions))

    async def _pass_through(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        server_reader, server_writer = await asyncio.open_connection(HOST, self._server.port)
        try:
            nonce = secrets.token_urlsafe(11)
            info = json.loads((await server_reader.readline()).removeprefix(b"INFO"))
            writer.write(
                b"INFO " + json.dumps(info | {"nonce": nonce, "tls_required": True}).encode() + b"\r\n"
            )
            await writer.start_tls(self.certificate.context)
            options = json.loads((await reader.readline()).removeprefix(b"CONNECT"))
            try:
                self.logins.append(self._log_in(options, nonce))
            except (Refused, Malformed, BadSignatureError, ValueError) as error:
                self.refusals.append(str(error))
                writer.write(b"-ERR 'Authorization Violation'\r\n")
                await reader.readline()  # its PING; closing with that unread would discard our answer
                return
            options = {name: value for name, value in options.items() if name not in _CREDENTIALS}
            options |= {"user": "node", "pass": self._server.passwords["node"]}
            server_writer.write(b"CONNECT " + json.dumps(options).encode() + b"\r\n")
            await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))
        finally:
            server_writer.close()

    def _log_in(self, options: Any, nonce: str) -> str:
        demand(isinstance(options, dict) and "nkey" not in options, "CONNECT must be an object with no nkey")
        jwt, signature, token = (str(options.get(name, "")) for name in _CREDENTIALS)
        demand(jwt == self.sentinel_jwt, "jwt is not the sentinel")
        demand(token.startswith(_TOKEN_PREFIX), "auth_token is not a binding")
        encoded = _unpadded(token.removeprefix(_TOKEN_PREFIX))
        demand(len(encoded) <= _MAX_BINDING_BYTES, "the binding is too long")
        binding = from_message(decode(encoded, NatsUserBindingV1), NatsUserBinding)
        demand(binding.chain_id == self._hub.params.chain_id, "the binding is for another chain")
        demand(binding.participant_type == Participant.CORTEX, "the binding is not a node's")
        demand(binding.issued_at_unix_ms <= unix_ms() + CLOCK_SKEW_MS, "the binding was issued in the future")
        self._hub.node(binding.operator_address).demand_signed(binding, binding.service_authorization_nonce)
        user_key = b32decode(binding.nats_user_pubkey)[1:-2]
        demand(nkey_text(b"\xa0", user_key) == binding.nats_user_pubkey, "nats_user_pubkey is not a user key")
        VerifyKey(user_key).verify(nonce.encode(), _unpadded(signature))
        return binding.operator_address


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
