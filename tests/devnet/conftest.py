import httpx
import pytest

from support.devnet import bundled_model, clients_of, modelless_task
from verifier.devnet.chain.params import Params
from verifier.devnet.net import Devnet


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def net(tmp_path):
    """Stepped by hand."""
    params = Params(block_seconds=None, challenge_open_window_blocks=10, max_evidence_retention_blocks=30)
    async with Devnet(tmp_path, params) as net:
        net.add_profile(bundled_model())
        yield net


@pytest.fixture
async def http(net):
    async with httpx.AsyncClient(base_url=net.chain_urls[0], timeout=30, trust_env=False) as client:
        yield client


@pytest.fixture
async def node(net):
    async with clients_of(net, net.add_verifier()) as clients:
        yield clients


@pytest.fixture
def task():
    return modelless_task()


@pytest.fixture
async def duty(net, node, task):
    """The round of `task`, just after the node was selected beside two peers that vote PASS."""
    task_id = net.submit(task, [node.operator.address, net.add_peer().address, net.add_peer().address])
    net.step()
    return net.chain.round(task_id, 1)
