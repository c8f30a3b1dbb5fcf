import pytest

from support.network import node_on
from verifier.devnet.chain.params import Params
from verifier.devnet.net import Devnet
from verifier.network.builders.ingress import Timeouts


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def node(tmp_path):
    """Blocks are made by hand, and no timeout is near, so a busy machine changes nothing."""
    async with (
        Devnet(tmp_path, Params(block_seconds=None)) as net,
        node_on(net, timeouts=Timeouts(stall=60, call=60)) as node,
    ):
        yield node
