"""`verifier devnet`: a simulated network to try the node on."""

from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import DEFAULT_PROFILE, Device, Json, ModelDir, ProfileName, emit, show_table
from verifier.devnet.kinds import WorkerKind
from verifier.errors import BadInput

app = typer.Typer(help="A local Worker, Builders and chain on the real wire.", no_args_is_help=True)


@app.command()
def task(
    out: Annotated[Path, typer.Option(help="The Task folder to create.")],
    profile: ProfileName = DEFAULT_PROFILE,
    prompt: Annotated[str | None, typer.Option(help="Generate an answer to this.")] = None,
    worker: Annotated[WorkerKind, typer.Option(case_sensitive=False)] = WorkerKind.HONEST,
    transcript: Annotated[
        Path | None, typer.Option(help="Commit to this one-line transcript instead.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 64,
    temperature: Annotated[float, typer.Option(min=0, max=2)] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    other_model: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="The folder an other-model Worker runs.")
    ] = None,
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
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} is not an empty folder; choose another")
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
