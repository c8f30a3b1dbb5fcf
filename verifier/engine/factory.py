"""From the operator's choice of engine to what `Verifier(engine=...)` takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from verifier.engine.interface import EngineConfig, Scorer, Weightless
from verifier.engine.remote.cluster import ClusterEngine, Placement
from verifier.engine.remote.replica import Build, local_engine
from verifier.engine.remote.supervised import SupervisedEngine
from verifier.errors import BadInput

# Returns a hash-checked model folder: this one, or with None, one that it finds or downloads.
VerifyFolder = Callable[[Path | None], Path]


def engine_factory(
    engine: str, verify: VerifyFolder, *, address: str | None = None, replicas: int | None = None
) -> Build:
    """`verify` is `partial(verified_folder, model)`. It is pickled, and runs before every load elsewhere."""
    build = local_engine if engine.lower() == "local" else partial(_verified_engine, verify)
    return placed(build, engine, address, replicas)


def vllm_factory(url: str | None, repo_id: str, *, supervised: bool = False) -> Build:
    """A node supervises the client, so that the server is timed and its health is watched."""
    from verifier.engine.remote.vllm import VllmServer

    if not url:
        raise BadInput("the vllm engine needs its server's URL: give --engine-url, or engine.url to a node")
    server = VllmServer(url, repo_id)
    return Weightless(partial(SupervisedEngine, build=server) if supervised else server)


def placed(build: Build, engine: str, address: str | None, replicas: int | None) -> Build:
    """`build`, called in this process, in a child, or in each Ray replica."""
    name = engine.lower()
    if name == "ray":
        return partial(ClusterEngine, placement=Placement(address, replicas), build=build)
    if name not in ("local", "supervised"):
        raise BadInput(f"there is no engine {engine!r}; the engines are local, supervised, ray and vllm")
    if address is not None or replicas is not None:
        raise BadInput(f"a Ray address and a number of replicas are for the ray engine, not the {name} one")
    return build if name == "local" else partial(SupervisedEngine, build=build)


def _verified_engine(verify: VerifyFolder, config: EngineConfig) -> Scorer:
    """On another machine the node's path may not exist, and on any the files may have changed since."""
    return local_engine(
        replace(config, model_dir=verify(config.model_dir if config.model_dir.is_dir() else None))
    )
