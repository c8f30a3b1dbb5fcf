"""`verifier devnet`: a simulated network to try the node on."""

from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import DEFAULT_PROFILE, Device, Json, ModelDir, ProfileName, emit, show_table
from verifier.cli.devnet_up import Worker, fund, order, skip, up
from verifier.cli.folders import require_empty
from verifier.cli.soak import soak
from verifier.devnet.kinds import PROMPTS, WorkerKind
from verifier.errors import BadInput

app = typer.Typer(help="A local Worker, Builders and chain on the real wire.", no_args_is_help=True)
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest output.")]
Temperature = Annotated[float, typer.Option(min=0, max=2, help="0 is greedy.")]
OtherModel = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="The folder an other-model Worker runs.")
]
_MIX = "Repeat it, and each answer takes one of the values at random."


@app.command()
def task(
    out: Annotated[Path, typer.Option(help="The Task folder to create.")],
    profile: ProfileName = DEFAULT_PROFILE,
    prompt: Annotated[str | None, typer.Option(help="Generate an answer to this.")] = None,
    worker: Worker = WorkerKind.HONEST,
    transcript: Annotated[
        Path | None, typer.Option(help="Commit to this one-line transcript instead.")
    ] = None,
    max_tokens: MaxTokens = 64,
    temperature: Temperature = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    other_model: OtherModel = None,
    model_dir: ModelDir = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a Task folder as a Worker would commit it."""
    from verifier.devnet.commit import commit_task
    from verifier.task.folder import write_task
    from verifier.task.pipeline import Verifier

    if (prompt is None) == (transcript is None):
        raise BadInput("give either --prompt or --transcript")
    if transcript and worker != WorkerKind.HONEST:
        raise BadInput("--worker goes with --prompt; a transcript is committed as it stands")
    require_empty(out)
    verifier = Verifier(profile, model_dir=model_dir)
    top_k = verifier.model.profile.required_top_k
    if transcript:
        from verifier.devnet.replay import generation_from_transcript

        generation = generation_from_transcript(transcript, verifier.tokenizer, top_k)
    else:
        from verifier.devnet.worker import GeneratingWorker

        generating = GeneratingWorker(verifier.tokenizer, top_k, device, other_model)
        generation = generating.generate(prompt or "", worker, max_tokens, temperature, seed)
    data = commit_task(generation, verifier.model.profile)
    write_task(out, data, verifier.model)
    facts = {
        "path": str(out),
        "task_id": data.facts.task_id.hex(),
        "generated_tokens": len(generation.values),
    }
    emit(facts) if as_json else show_table(*facts.items(), header=False)


def _read_prompts(file: Path) -> list[str]:
    from verifier.files import read_bounded

    try:
        lines = read_bounded(file, 16 << 20).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text") from None
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise BadInput(f"{file} holds no prompt; give one to a line")
    return prompts


@app.command()
def transcripts(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to create.")],
    profile: ProfileName = DEFAULT_PROFILE,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A prompt on each line. By default 16 of our own.")
    ] = None,
    worker: Worker = WorkerKind.HONEST,
    max_tokens: MaxTokens = 64,
    count: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="How many answers. By default one to a prompt.")
    ] = None,
    temperature: Annotated[
        list[float] | None, typer.Option(min=0, max=2, help=f"By default 0.7. {_MIX}")
    ] = None,
    top_k: Annotated[list[int] | None, typer.Option(min=0, max=1000, help=f"0 is no limit. {_MIX}")] = None,
    top_p: Annotated[list[float] | None, typer.Option(min=1e-6, max=1, help=f"1 is no limit. {_MIX}")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="The first answer's; the rest count up.")] = 1,
    batch_size: Annotated[int, typer.Option(min=1, max=1024, help="Answers generated at once.")] = 32,
    other_model: OtherModel = None,
    model_dir: ModelDir = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Generate transcripts with transformers, for `profile calibrate` and `check`."""
    import json
    from itertools import cycle
    from random import Random

    from verifier.devnet.replay import transcript_of
    from verifier.files import write_file
    from verifier.progress import progress
    from verifier.task.pipeline import Verifier

    if out.exists():
        raise BadInput(f"{out} already exists; choose another file")
    texts = _read_prompts(prompts) if prompts else PROMPTS
    verifier = Verifier(profile, model_dir=model_dir)
    from verifier.devnet.worker import GeneratingWorker, sampling

    pick, seeds = Random(seed).choice, range(seed, seed + (count or len(texts)))
    orders = [
        (text, sampling(pick(temperature or [0.7]), own_seed, pick(top_k or [0]), pick(top_p or [1.0])))
        for own_seed, text in zip(seeds, cycle(texts))
    ]
    generating = GeneratingWorker(
        verifier.tokenizer, verifier.model.profile.required_top_k, device, other_model
    )
    lines = [""] * len(orders)
    with progress("Generating", len(orders)) as advance:
        for place, generation in generating.generate_many(orders, worker, max_tokens, batch_size):
            names = {"id": f"{worker}/{seeds[place]}", "class": worker}
            lines[place] = json.dumps(names | transcript_of(generation))
            advance(1)
    write_file(out, "\n".join([*lines, ""]).encode())
    facts = {"path": str(out), "transcripts": len(lines)}
    emit(facts) if as_json else show_table(*facts.items(), header=False)


for command in (up, fund, order, skip, soak):
    app.command()(command)
