"""`verifier devnet up`, and the commands that steer it while it runs."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verifier.cli.common import DEFAULT_PROFILE, Json, ModelDir, ProfileName, emit, note
from verifier.cli.facts import present, read_address
from verifier.cli.folders import require_empty
from verifier.devnet.kinds import WorkerKind
from verifier.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from verifier.devnet.chain.params import Params

Worker = Annotated[WorkerKind, typer.Option(case_sensitive=False, help="What the Worker really does.")]
ChainUrl = Annotated[
    str, typer.Option("--chain", metavar="URL", help="An endpoint that `devnet up` printed.")
]


class Stage(StrEnum):
    SELECTED = "selected"
    CLOSED = "closed"
    SETTLED = "settled"


def _params(block_seconds: float, changes: list[str]) -> "Params":
    from dataclasses import fields, replace

    from verifier.devnet.up import PARAMS

    names = [item.name for item in fields(PARAMS) if item.type is int]
    values: dict[str, Any] = {"block_seconds": block_seconds}
    for change in changes:
        name, _, text = (part.strip().lower() for part in change.partition("="))
        if name not in names:
            raise BadInput(f"--set: there is no parameter {name!r}; there are {', '.join(names)}")
        try:
            values[name] = int(text)
        except ValueError:
            raise BadInput(f"--set: write {name}=NUMBER, with a whole number") from None
    return replace(PARAMS, **values)


def up(
    profile: ProfileName = DEFAULT_PROFILE,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", help="For the node's keys and state. By default a new temporary one."),
    ] = None,
    tasks: Annotated[
        int | None, typer.Option(min=0, help="How many Tasks the Worker makes by itself. By default no end.")
    ] = None,
    every: Annotated[float, typer.Option(min=0, help="Seconds between Tasks.")] = 5,
    assign: Annotated[
        bool, typer.Option("--assign", help="Select the node without a handraise, for `run-task TASK_ID`.")
    ] = False,
    fund: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS", help="Give this account money, to try `operator`. It can be repeated."
        ),
    ] = None,
    block_seconds: Annotated[float, typer.Option(min=0.01, max=60, help="The time between blocks.")] = 0.5,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=NUMBER", help="A parameter of the chain. It can be repeated."),
    ] = None,
    model_dir: ModelDir = None,
    as_json: Json = False,
) -> None:
    """Start a chain and three Builders, and print settings for `verifier run`. Stop it with Ctrl-C."""
    import shlex
    import tempfile

    from verifier.devnet.net import Devnet
    from verifier.devnet.nodes import NodeFolder
    from verifier.devnet.up import run_network
    from verifier.node.process import with_signals
    from verifier.task.pipeline import Verifier

    def on_started(net: Devnet, node: NodeFolder) -> None:
        for address in funded:
            net.fund(address)
        if as_json:
            places = {"config": str(node.config), "chain": net.chain_urls, "metrics": node.metrics_url}
            model_id = verifier.model.profile.model_id.hex()
            names = {"chain_id": net.chain_id, "model_id": model_id, "operator": node.address}
            emit({"event": "started", **places, **names})
        else:
            typer.echo(node.config.read_text(), nl=False)
        how = "assigned directly" if assign else "announced while a node is listening"
        note(f"The devnet is up, and Tasks are {how}. In another terminal:")
        note(f"  verifier {'run-task TASK_ID' if assign else 'run'} --config {shlex.quote(str(node.config))}")

    def on_event(event: dict[str, object]) -> None:
        emit(event) if as_json else note("  ".join(f"{name}={value}" for name, value in event.items()))

    funded, params = (
        [read_address(text, "--fund") for text in fund or ()],
        _params(block_seconds, changes or []),
    )
    verifier = Verifier(profile, model_dir=model_dir)
    home = require_empty(folder) if folder else Path(tempfile.mkdtemp(prefix="verifier-devnet-"))
    with_signals(
        lambda stop: run_network(
            verifier, home, params, stop, on_started, on_event, tasks=tasks, every=every, assign=assign
        )
    )


def _ask(url: str, command: str, **fields: object) -> dict[str, Any]:
    """The answer may take as long as a Task does."""
    import httpx

    try:
        with httpx.Client(base_url=url, timeout=httpx.Timeout(None, connect=10), trust_env=False) as client:
            response = client.post(f"/devnet/{command}", json=fields)
        answer = dict(response.json())
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise BadInput("--chain must be a URL that `verifier devnet up` printed") from None
    except httpx.TransportError as error:
        raise Unavailable(f"no devnet answers at that address ({error}); is `devnet up` running?") from None
    except (ValueError, TypeError):
        answer = {}
    if not answer or (response.status_code in (404, 501) and answer.get("code") != 5):
        raise BadInput("that endpoint is not one of `verifier devnet up`")
    if response.is_error:
        raise BadInput(str(answer.get("message")))
    return answer


def fund(
    address: str,
    chain: ChainUrl,
    amount: Annotated[int, typer.Option(min=1, help="In uusdc.")] = 100_000_000,
    as_json: Json = False,
) -> None:
    """Give an account money on a running devnet."""
    present(_ask(chain, "fund", address=read_address(address, "ADDRESS"), amount=amount), as_json)


def skip(
    chain: ChainUrl,
    blocks: Annotated[int, typer.Option(min=0, help="Make this many blocks.")] = 0,
    to: Annotated[int, typer.Option(min=0, metavar="HEIGHT", help="Make blocks up to this one.")] = 0,
    epochs: Annotated[int, typer.Option(min=0, help="Go to the start of the epoch this far ahead.")] = 0,
    as_json: Json = False,
) -> None:
    """Make a running devnet's blocks at once. An open duty's deadlines pass with them."""
    if sum(map(bool, (blocks, to, epochs))) != 1:
        raise BadInput("give one of --blocks, --to and --epochs")
    present(_ask(chain, "skip", blocks=blocks, to=to, epochs=epochs), as_json)


def order(
    chain: ChainUrl,
    worker: Worker = WorkerKind.HONEST,
    assign: Annotated[
        str | None,
        typer.Option(
            metavar="OPERATOR", help="Select it with no handraise. If its node is off, it is jailed."
        ),
    ] = None,
    hold_until: Annotated[
        int, typer.Option(min=0, metavar="HEIGHT", help="The peers commit only then, so the duty stays open.")
    ] = 0,
    wait: Annotated[Stage, typer.Option(case_sensitive=False, help="When to return.")] = Stage.SELECTED,
    as_json: Json = False,
) -> None:
    """Have a running devnet's Worker make one Task now. Exits 1 if it selects no real node."""
    operator = read_address(assign, "--assign") if assign else None
    placed = _ask(chain, "order", worker=worker, assign=operator, hold_until=hold_until, wait=wait)
    if as_json:
        emit(placed)
    else:
        lists = {name: value.values() for name, value in placed.items() if isinstance(value, dict)}
        texts = {name: " ".join(map(str, values)) for name, values in lists.items()}
        shown = placed | texts | {"selected": " ".join(placed["selected"]) or "nobody: no hand was raised"}
        present({name: value for name, value in shown.items() if value}, as_json)
    raise typer.Exit(0 if placed["selected"] else 1)
