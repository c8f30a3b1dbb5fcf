"""Engine replicas on Ray.

Ray's driver runs in the supervised process, never in the node's: it takes over signals, and it ends its
own process when the cluster's head goes away.
"""

import os
import re
import secrets
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from verifier.engine.interface import EngineConfig, Scorer
from verifier.engine.remote.replica import HANG_SECONDS, Build, local_engine
from verifier.engine.remote.supervised import SupervisedEngine
from verifier.errors import BadInput, Unavailable

MOST_REPLICAS = 256
OBJECT_STORE_BYTES = 512 << 20  # only requests and scores pass through it
QUIET = {  # Ray reads its environment when it is imported
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",
    # Despite its name, this keeps a local Ray on loopback on Linux too. It also stops the search for
    # this machine's address, which connects a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class Placement:
    address: str | None = None  # the head of a cluster that this machine has joined; None starts a local Ray
    replicas: int | None = None  # one for each GPU, or one on the CPU

    def __post_init__(self) -> None:
        if not find_spec("ray"):
            raise BadInput("this needs the ray extra. In the project's folder: pip install '.[ray]'")
        if self.address is not None and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", self.address):
            raise BadInput(f"the Ray address {self.address!r} is not the head's HOST:PORT")
        if self.replicas is not None and not 1 <= self.replicas <= MOST_REPLICAS:
            raise BadInput(f"{self.replicas} replicas were asked for; the limits are 1 and {MOST_REPLICAS}")


class ClusterEngine(SupervisedEngine):
    """A `WatchedScorer`. `build` is pickled, and called in each replica.

    `info.batch_tokens` is the sum over the replicas, so that callers keep all of them fed.
    """

    def __init__(
        self,
        config: EngineConfig,
        placement: Placement,
        build: Build = local_engine,
        *,
        hang_seconds: float = HANG_SECONDS,
    ) -> None:
        if (config.device or "cpu").lower() not in ("cpu", "cuda"):
            raise BadInput(
                "Ray places the replicas: give cpu or cuda, and pick GPUs with CUDA_VISIBLE_DEVICES"
            )
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # a local Ray's sockets and logs; mode 0700
        start = partial(_start, placement, self.folder, build, hang_seconds)
        super().__init__(
            replace(config, model_dir=config.model_dir.absolute()), start, hang_seconds=hang_seconds
        )

    def close(self) -> None:
        super().close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _start(
    placement: Placement, folder: Path, build: Build, hang_seconds: float, config: EngineConfig
) -> Scorer:
    if placement.address:
        _join(placement.address)
    else:
        build = partial(_at_home, Path.home(), build)
        _start_local(folder, placement.replicas or 1)
    from verifier.engine.remote.router import Router

    return Router(config, placement.replicas, build, hang_seconds)


def _join(address: str) -> None:
    os.environ |= QUIET
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    try:
        ray.init(address, configure_logging=False)
    except Exception as error:  # Ray's errors for a missing head, token or local node share no base
        raise Unavailable(f"cannot join the Ray cluster at {address}: {error}") from None


def _start_local(folder: Path, replicas: int) -> None:
    # Even with usage reporting off, Ray asks the clouds' metadata services where it is, unless its home
    # holds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    for session in folder.glob("session_2*"):  # of the starts before this one
        shutil.rmtree(session, ignore_errors=True)
    os.environ |= QUIET | {
        "HOME": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // replicas)))
    import ray

    ray.init(
        "local",
        num_cpus=replicas,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        configure_logging=False,
        _temp_dir=str(folder),
    )


def _at_home(home: Path, build: Build, config: EngineConfig) -> Scorer:
    """A replica keeps its caches in the operator's home, not in Ray's."""
    os.environ["HOME"] = str(home)
    return build(config)
