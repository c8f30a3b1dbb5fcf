"""`verifier profile`: build a Profile, and check a model folder against one."""

from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import PROFILE_HELP, Json, ModelDir, OptionalProfile, emit, note, show_table
from verifier.errors import BadInput

app = typer.Typer(help="Build, verify and calibrate Profiles.", no_args_is_help=True)


@app.command()
def build(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder, or a repository as owner/name.")],
    out: Annotated[Path, typer.Option(help="The Profile folder to create.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the repository.")] = None,
    top_k: Annotated[int, typer.Option(help="K, the length of each position's list.")] = 20,
    version: Annotated[int, typer.Option(min=1, max=2**32 - 1, help="The Profile's version.")] = 1,
    chain_id: Annotated[str | None, typer.Option(help="The chain that the model id is derived for.")] = None,
    proposer: Annotated[str | None, typer.Option(help="The address that registers the model.")] = None,
    as_json: Json = False,
) -> None:
    """Make a manifest and a Profile from a model. One that would not load is refused."""
    from verifier.engine.batching.loading import check_folder
    from verifier.engine.interface import EngineConfig
    from verifier.models.build import LOCAL_CHAIN_ID, NO_PROPOSER, build_profile

    if (out / "profile.json").exists() or (out / "manifest.json").exists():
        raise BadInput(f"{out} already holds a Profile; choose another folder")
    remarks: list[str] = []
    model = build_profile(
        source,
        revision=revision,
        top_k=top_k,
        version=version,
        chain_id=chain_id or LOCAL_CHAIN_ID,
        proposer=proposer or NO_PROPOSER,
        check=lambda folder: remarks.extend(check_folder(EngineConfig(folder))),
    )
    model.save(out)
    facts = {
        "path": str(out),
        "repo_id": model.name,
        "revision": model.manifest.source.revision,
        "files": len(model.manifest.artifacts.files),
        "model_id": model.profile.model_id.hex(),
        "manifest_hash": model.profile.manifest_hash.hex(),
        "tokenizer_hash": model.profile.tokenizer_hash.hex(),
        "model_weight_digest": model.manifest.artifacts.model_weight_digest.hex(),
        "evidence_schema_hash": model.profile.evidence_schema_hash.hex(),
    }
    emit(facts) if as_json else show_table(*facts.items(), header=False)
    for remark in remarks:
        note(remark)
    note("Its bounds are the testnet's. Fit them to honest transcripts with `verifier profile calibrate`.")
    note("Save those from your inference servers, or make a first set with `verifier devnet transcripts`.")


@app.command()
def verify(
    target: Annotated[
        str | None, typer.Argument(help=f"With --profile, the model folder. Otherwise: {PROFILE_HELP}")
    ] = None,
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    as_json: Json = False,
) -> None:
    """Hash a model folder afresh, and compare it with a Profile's manifest."""
    from verifier.models.folder import find_problems, locate
    from verifier.models.profiles import load_profile

    if not (name := profile or target):
        raise BadInput("name the Profile with --profile")
    model = load_profile(name)
    folder = locate(model, Path(target) if profile and target else model_dir)
    problems = list(find_problems(model.manifest, folder, reread=True))
    if as_json:
        emit({"ok": not problems, "model": str(folder), "problems": problems})
    else:
        lines = [("FAIL", problem) for problem in problems] or [("OK", f"{folder} is {model.name}")]
        show_table(*lines, header=False)
    raise typer.Exit(1 if problems else 0)
