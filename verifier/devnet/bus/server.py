"""A nats-server on loopback, as a child process."""

import asyncio
import json
import secrets
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from verifier.devnet.serving import HOST
from verifier.errors import BadInput
from verifier.files import write_file
from verifier.network.envelope import STREAM, Kind

ASSIGNMENTS = "trueopen.verifier-assignment"
_START_SECONDS = 30
# The shell waits on a pipe from us. It closes when we stop or die, even by SIGKILL, and the server goes too.
_UNTIL_PIPE_CLOSES = '"$@" & read -r _; kill -9 $!; wait'
_NODE_PERMISSIONS = {
    "publish": [
        f"{Kind.HANDRAISE.prefix}.*",
        f"{Kind.VERIFY_RESULT.prefix}.*",
        "$JS.API.CONSUMER.>",
        f"$JS.API.STREAM.INFO.{STREAM}",
        f"$JS.ACK.{STREAM}.>",
    ],
    "subscribe": [f"{Kind.OPEN_VERIFY.prefix}.*", f"{ASSIGNMENTS}.*", "_INBOX.>"],
}


def find_nats_server() -> str | None:
    return shutil.which("nats-server")


class NatsServer:
    """It has two users, "builder" and "node", whose passwords never leave this process and its folder."""

    def __init__(self, folder: Path) -> None:
        self.passwords = {"builder": secrets.token_hex(16), "node": secrets.token_hex(16)}
        self.port = 0  # a new one at each start
        self._folder = folder.resolve()
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        program, folder = find_nats_server(), self._folder
        if program is None:
            raise BadInput("the devnet's bus needs nats-server on PATH")
        folder.mkdir(mode=0o700, exist_ok=True)  # the stream holds salts
        for stale in folder.glob("*.ports"):
            stale.unlink()
        users = [
            {"user": "builder", "password": self.passwords["builder"]},
            {"user": "node", "password": self.passwords["node"], "permissions": _NODE_PERMISSIONS},
        ]
        settings = {"host": HOST, "port": -1, "authorization": {"users": users}}
        write_file(folder / "nats.conf", json.dumps(settings, indent=1).encode())
        options = "--config", "nats.conf", "--jetstream", "--store_dir", ".", "--ports_file_dir", "."
        with (folder / "nats.log").open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *("sh", "-c", _UNTIL_PIPE_CLOSES, "sh", program, *options),
                cwd=folder,
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # a Ctrl-C is for us; we stop the server ourselves
            )
        try:
            async with asyncio.timeout(_START_SECONDS):
                while not (ports := b"".join(path.read_bytes() for path in folder.glob("*.ports"))):
                    await asyncio.sleep(0.01)
        except TimeoutError:
            raise BadInput(f"nats-server did not start; see {folder / 'nats.log'}") from None
        self.port = urlsplit(json.loads(ports)["nats"][0]).port or 0

    def erase_stream(self) -> None:
        shutil.rmtree(self._folder / "jetstream", ignore_errors=True)

    async def stop(self) -> None:
        process, self._process, self.port = self._process, None, 0
        if process and process.stdin:
            process.stdin.close()
            await process.wait()
