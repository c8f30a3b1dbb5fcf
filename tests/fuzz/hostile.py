"""Gives each parser the costliest input that its size limit admits. It runs as a process, under caps."""

import asyncio
import resource
import sys
from contextlib import aclosing
from functools import partial

from verifier.audit.opening import Opening
from verifier.errors import VerifierError
from verifier.models.manifest import MAX_MANIFEST_BYTES, parse_manifest
from verifier.network.builders import connect
from verifier.network.chain import client as chain
from verifier.network.chain import endpoint, views
from verifier.protocol import bundles
from verifier.protocol.addresses import address_text
from verifier.protocol.values import Scope
from verifier.protocol.worker_values import decode_worker_values
from verifier.stored import MAX_DOCUMENT_BYTES, parse_document
from verifier.task.folder import TaskFile
from verifier.task.receipt import Receipt, unpack_values

MAX_ADDED_BYTES, MAX_CPU_SECONDS = 1 << 30, 60


def fillings(size):
    """Values that cost far more parsed than they do as bytes."""
    yield b"[" * size
    yield b'{"a":' * (size // 5)
    yield b"9" * size
    yield b"[" + b"{}," * (size // 3) + b"{}]"
    yield b"{" + b",".join(b'"%x":0' % number for number in range(size // 10)) + b"}"


def read_last_frame(data):
    async def pieces():
        yield b"\x02" + len(data).to_bytes(4) + data

    async def read():
        async with aclosing(connect.decode_stream(pieces(), 64)) as messages:
            return [message async for message in messages]

    asyncio.run(read())


def document(kind, inside):
    start = b'{"format":"%s","version":1,' % kind.model_fields["format"].default.encode()
    return lambda data: parse_document(kind, data, "file"), MAX_DOCUMENT_BYTES, start + inside


def read_worker_values(data):
    scope = Scope(
        chain_id="chain",
        task_id=bytes(32),
        task_hash=bytes(32),
        verify_round=1,
        operator=address_text(bytes(20)),
    )
    decode_worker_values(scope, (2**32 - 1).to_bytes(4) + data, 2**32 - 1, 256)


PARSERS = {  # the parser, its limit, and JSON with a place for the filling
    "receipt": document(Receipt, b'"timeline":%s}'),
    "task": document(TaskFile, b'"facts":{"required_evidence_commitments":%s}}'),
    "opening": document(Opening, b'"metric_path":%s}'),
    "model manifest": (parse_manifest, MAX_MANIFEST_BYTES, b'{"artifacts":{"files":%s}}'),
    "bundle manifest": (
        partial(bundles.BundleManifest.from_canonical, check="manifest"),
        bundles.MAX_MANIFEST_BYTES,
        b'{"artifacts":%s}',
    ),
    "chain": (
        partial(endpoint.parse, kind=chain._Page[views.Report]),
        endpoint.MAX_ANSWER_BYTES,
        b'{"reports":%s}',
    ),
    "chain view": (
        partial(endpoint.parse, kind=views.ResultReceiptState),
        endpoint.MAX_ANSWER_BYTES,
        b'{"unknown":%s}',
    ),
    "frame": (read_last_frame, connect.MAX_ERROR_BYTES, b'{"error":%s}'),
    "values file": (
        lambda data: unpack_values(len(data).to_bytes(8, "little") + data, "file"),
        1 << 20,
        b"%s",
    ),
    "worker values": (read_worker_values, 1 << 20, b"%s"),
}

if __name__ == "__main__":
    with open("/proc/self/statm") as memory:  # noqa: PTH123
        mapped = int(memory.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_ADDED_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS,) * 2)
    for name, (parse, limit, shape) in PARSERS.items():
        for number, filling in enumerate(fillings(limit - 200)):
            print(name, number, flush=True)
            try:
                parse(shape % filling)
            except VerifierError as error:
                assert len(str(error)) < 1000
            else:
                sys.exit("it was accepted")
