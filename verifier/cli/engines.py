"""The options that choose an engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.engine.interface import EngineConfig, Scorer
    from verifier.models.profiles import ModelProfile

Engine = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="local (in this process), supervised (in a child that is restarted), ray (on every GPU) "
        "or vllm (a server that you trust).",
    ),
]
EngineUrl = Annotated[
    str | None,
    typer.Option("--engine-url", metavar="URL", help="The vLLM server. Its key comes from VLLM_API_KEY."),
]
RayAddress = Annotated[
    str | None,
    typer.Option("--ray-address", metavar="HOST:PORT", help="A Ray cluster's head. By default a local Ray."),
]
Replicas = Annotated[
    int | None, typer.Option("--replicas", min=1, help="For --engine ray. By default one for each GPU.")
]
WeightMemory = Annotated[
    str | None,
    typer.Option(
        "--weight-memory",
        metavar="SIZE",
        help="The most device memory that weights may take, such as 512MiB or 18GB. By default, what fits.",
    ),
]
Scales = Annotated[
    Literal["stored", "power-of-two"],
    typer.Option(
        "--fp8-scales",
        case_sensitive=False,
        help="Block FP8 weights as they are stored, or rounded again as vLLM does with DeepGEMM.",
    ),
]


def chosen_engine(
    model: "ModelProfile",
    engine: str | None,
    ray_address: str | None = None,
    replicas: int | None = None,
    url: str | None = None,
) -> "Callable[[EngineConfig], Scorer]":
    """The options as `Verifier`'s `engine` argument. With none of them, the engine is local."""
    from functools import partial

    from verifier.engine.factory import engine_factory, vllm_factory
    from verifier.models.folder import verified_folder

    name = (engine or ("vllm" if url else "local")).lower()
    if name == "vllm" and ray_address is None and replicas is None:
        return vllm_factory(url, model.name)
    if url or name == "vllm":
        raise BadInput("--engine-url is for --engine vllm, and --ray-address and --replicas for --engine ray")
    return engine_factory(name, partial(verified_folder, model), address=ray_address, replicas=replicas)
