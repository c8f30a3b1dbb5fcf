"""`verifier probe`: question an endpoint, and judge its answers."""

import json
import os
import re
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from verifier.cli.check import Ending, FailOn, Model, ReportFile, ShowText, opened_checker
from verifier.cli.common import Device, Json, OptionalProfile, emit, note
from verifier.cli.engines import Engine, EngineUrl, RayAddress, Replicas, Scales, WeightMemory
from verifier.errors import BadInput

KEY_VARIABLE = "VERIFIER_API_KEY"


def _key(variable: str | None) -> str | None:
    """No other service's variable is read unasked: its key would go to whatever URL was given."""
    if variable and not os.environ.get(variable):
        raise BadInput("--key-env takes the name of an environment variable, and no such variable is set")
    return os.environ.get(variable or KEY_VARIABLE)


def _show_gives(described: dict[str, Any], saved: Path) -> None:
    gives = described["gives"]
    seeds = {True: "seeds that replay", False: "no seeds that replay", None: "seeds untried"}[gives["seed"]]
    ids, usage = (
        name if gives[key] else f"no {name}" for key, name in (("token_ids", "ids"), ("usage", "usage"))
    )
    typer.echo(
        f"\nThe server gives {ids}, {'' if gives['logprobs'] else 'no '}logprobs, {usage} and {seeds}."
    )
    spent = "{requests:,} answers took {generated_tokens:,} of {budget:,} tokens".format(**described)
    typer.echo(f"{spent}. They are saved in {saved}.")


def probe(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="The API's root, such as https://api.example.com/v1.")
    ],
    profile: OptionalProfile = None,
    model: Model = None,
    served_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The server's name for the model. By default from its list."),
    ] = None,
    key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"The variable that holds the key. By default {KEY_VARIABLE}."),
    ] = None,
    budget: Annotated[int, typer.Option(min=16, help="The most tokens to have generated.")] = 2000,
    answers: Annotated[
        int, typer.Option(min=1, help="How many approved answers an early approval needs.")
    ] = 6,
    rate: Annotated[float | None, typer.Option(min=0.01, help="The most requests a minute.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds to wait for an answer.")] = 120,
    completions: Annotated[bool, typer.Option("--completions", help="Ask /completions, not a chat.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the pairs are added. By default probe-HOST-TIME.jsonl."),
    ] = None,
    report: ReportFile = None,
    show_text: ShowText = False,
    fail_on: FailOn = None,
    device: Device = None,
    weight_memory: WeightMemory = None,
    fp8_scales: Scales = "stored",
    engine: Engine = None,
    engine_url: EngineUrl = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    as_json: Json = False,
) -> None:
    """Question an OpenAI-compatible endpoint, and say whether it serves the model that it claims.

    It stops as soon as the evidence decides, or when the budget is spent.
    """
    from verifier.task.probe.endpoint import Endpoint
    from verifier.task.probe.run import Probe

    place = engine, ray_address, replicas, engine_url
    loading = {"device": device, "weight_memory": weight_memory, "fp8_scales": fp8_scales}
    with ExitStack() as stack:
        endpoint = Endpoint(url, _key(key_env), timeout=timeout, requests_a_minute=rate, on_wait=note)
        stack.enter_context(closing(endpoint))
        path = out or Path(
            f"probe-{re.sub(r'[^A-Za-z0-9.]', '-', endpoint.host)}-{datetime.now():%Y%m%d-%H%M%S}.jsonl"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInput(f"cannot write the pairs to {path}; choose another file with --out")
        checker = stack.enter_context(opened_checker(profile, model, place, loading))
        ending = Ending(checker, report, show_text, fail_on)
        run = Probe(endpoint, checker, served_model, budget=budget, answers=answers, is_chat=not completions)
        note(f"Loading {checker.verifier.model.name}, to question {run.provider}.")
        _ = checker.verifier.scorer  # before any token is paid for

        @cache
        def file() -> IO[str]:
            private = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            return stack.enter_context(os.fdopen(private, "w"))

        try:
            for result in run.run(lambda pair: print(json.dumps(pair), file=file(), flush=True)):
                if as_json:
                    emit(result)
                doubts = ", ".join(f["id"] for f in result["findings"] if f["status"] in ("fail", "review"))
                outcome = result.get("error") or f"{result['decision']}{f' ({doubts})' if doubts else ''}"
                note(f"answer {run.asked:<3} {run.spent:>5,} of {budget:,} tokens  {outcome}")
        except KeyboardInterrupt:
            run.stopped = "error: interrupted"
        totals, has_failed = checker.totals(), run.stopped not in ("decided", "budget")
        if not totals["checked"]:
            raise BadInput(
                f"no answer of {endpoint.host} could be judged" + (f"; see {path}" if run.asked else "")
            )
        if has_failed:
            note(run.stopped)
        if not as_json:
            _show_gives(run.describe(), path)
        totals["probe"] = run.describe() | {"saved": str(path)}
        raise ending.finish(totals, as_json=as_json, is_incomplete=has_failed)
