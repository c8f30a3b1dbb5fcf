"""Real nodes for a devnet: their settings and keys on disk, and a way to run one in this process."""

import asyncio
import json
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from verifier.devnet.net import Devnet
from verifier.devnet.peers import Operator
from verifier.devnet.serving import HOST
from verifier.files import write_file
from verifier.models.profiles import ModelProfile
from verifier.network.hedge import cancel
from verifier.network.keystore import save_key
from verifier.node.daemon import Node
from verifier.node.keys import Keyring
from verifier.node.models import Engines
from verifier.node.settings import Settings
from verifier.node.startup import open_node


@dataclass(frozen=True)
class NodeFolder:
    operator: Operator
    config: Path
    metrics_url: str

    @property
    def address(self) -> str:
        return self.operator.address

    async def obstacles(self, client: httpx.AsyncClient) -> set[str]:
        try:
            return set((await client.get(f"{self.metrics_url}/ready")).json()["obstacles"])
        except httpx.TransportError:
            return {"starting"}


def _free_port() -> int:
    """Below the range that outgoing connections draw from, so that it is still free after a restart."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port := 20_000 + secrets.randbelow(12_000)))
            except OSError:
                continue
            return port


def write_node(
    net: Devnet, folder: Path, models: Sequence[ModelProfile], more: str = "", endpoints: Sequence[str] = ()
) -> NodeFolder:
    """Register a new operator, and write all that `verifier run` needs. `more` is further TOML."""
    operator, password, port, folder = (
        net.add_verifier(),
        secrets.token_hex(16),
        _free_port(),
        folder.absolute(),
    )
    net.accuser.state_dirs[operator.address] = folder / "state"
    save_key(folder / "service-key.json", operator.service_key, password, cost=1024)
    write_file(folder / "password", password.encode())

    def text(value: object) -> str:
        return json.dumps(value, default=str, ensure_ascii=False)  # a JSON string or list is TOML too

    tables = [
        f'operator = {text(operator.address)}\nstate_dir = "state"',  # relative, so that the node can move
        '[key]\nkeystore = "service-key.json"\npassword_file = "password"',
        f"[chain]\nid = {text(net.chain_id)}\nendpoints = {text(endpoints or net.chain_urls)}",
        f"[metrics]\nport = {port}",
    ]
    for model in models:
        stored = model.folder or folder / "profiles" / model.profile.model_id.hex()
        if not model.folder:
            model.save(stored)
        profile = (
            f"model_id = {text(model.profile.model_id.hex())}\nversion = {model.profile.profile_version}"
        )
        model_dir = f"\nmodel_dir = {text(model.model_dir.absolute())}" if model.model_dir else ""
        tables.append(f"[[profiles]]\n{profile}\nmanifest = {text(stored.absolute())}{model_dir}")
    write_file(folder / "verifier.toml", "\n\n".join([*tables, more]).encode())
    return NodeFolder(operator, folder / "verifier.toml", f"http://{HOST}:{port}")


@asynccontextmanager
async def running_node(settings: Settings, operator: Operator, engines: Engines) -> AsyncIterator[Node]:
    """Leaving the block stops it where it stands, without a drain."""
    async with open_node(settings, Keyring([operator.service_key]), engines) as node:
        running = asyncio.create_task(node.run(asyncio.Event()))
        try:
            yield node
        finally:
            await cancel(running)
