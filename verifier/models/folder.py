"""Model folders: which files count, where a Profile's model is, and whether it is the right one."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from verifier.errors import BadInput, Unavailable, require
from verifier.models.hashing import hash_files
from verifier.models.manifest import Manifest, ModelFile
from verifier.models.profiles import ModelProfile

# The first row that matches a file's lower-cased name gives its role.
ROLES = {
    "MODEL_CONFIG": ("config.json",),
    "GENERATION_CONFIG": ("generation_config.json",),
    "DECODE_VECTORS": ("*decode_vectors*",),
    "TOKENIZER": ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    "TOKENIZER_CONFIG": ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "QUANT_CONFIG": ("quantization_config.json", "quant_config.json"),
    "WEIGHT_SHARD": ("*.safetensors", "*.bin", "*.pt"),
    "CHAT_TEMPLATE": ("*.jinja", "*chat_template*"),
    "OTHER_REQUIRED": (
        *("preprocessor_config.json", "processor_config.json", "*.index.json", "*.gguf", "*.py"),
        *("license", "license.txt", "notice", "notice.txt"),
    ),
}
NEVER_LOADED = ".bin", ".pt", ".gguf", ".py"  # pickles, code and other runtimes' weights


def role_of(path: str) -> str | None:
    *folders, name = path.split("/")
    if any(part.startswith(".") for part in (*folders, name)) or {"refs", "snapshots", "blobs"} & set(
        folders
    ):
        return None
    return next(
        (role for role, names in ROLES.items() if any(fnmatchcase(name.lower(), n) for n in names)), None
    )


def discover(folder: Path) -> dict[str, str]:
    """Each file that a manifest would list, in its order, with its role."""
    paths = (
        Path(root, name).relative_to(folder).as_posix()
        for root, _, names in os.walk(folder)
        for name in names
    )
    return {path: role for path in sorted(paths) if (role := role_of(path))}


def describe_files(folder: Path) -> tuple[ModelFile, ...]:
    roles = discover(folder)
    digests = hash_files([folder / path for path in roles])
    return tuple(
        ModelFile(
            digest=f"sha256:{digest.hex()}", path=path, role=role, size_bytes=(folder / path).stat().st_size
        )
        for (path, role), digest in zip(roles.items(), digests, strict=True)
    )


def _needed(manifest: Manifest, with_weights: bool) -> list[ModelFile]:
    files = (file for file in manifest.artifacts.files if not file.path.endswith(NEVER_LOADED))
    return [file for file in files if with_weights or file.role != "WEIGHT_SHARD"]


def find_problems(
    manifest: Manifest, folder: Path, *, reread: bool = False, with_weights: bool = True
) -> Iterator[str]:
    """Why this folder would not load as the manifest's model. The cheap findings come first."""
    listed = {file.path for file in manifest.artifacts.files}
    for path, role in discover(folder).items():
        is_inert = role == "OTHER_REQUIRED" and not path.endswith(".index.json")
        if path not in listed and "/" not in path and not is_inert and not path.endswith(NEVER_LOADED):
            yield f"{path} is not in the manifest, and could change how the model loads"
    whole = []
    for file in _needed(manifest, with_weights):
        if not (folder / file.path).is_file():
            yield f"{file.path} is missing"
        elif (size := (folder / file.path).stat().st_size) != file.size_bytes:
            yield f"{file.path} has {size:,} bytes, not {file.size_bytes:,}"
        else:
            whole.append(file)
    for file, digest in zip(
        whole, hash_files([folder / file.path for file in whole], reread=reread), strict=True
    ):
        if file.digest != f"sha256:{digest.hex()}":
            yield f"{file.path} does not have the manifest's SHA-256"


def download(repo_id: str, revision: str | None, paths: list[str] | None = None) -> Path:
    """The Hugging Face cache's folder for these files; by default, every file that has a role."""
    import huggingface_hub as hub

    try:
        if paths is None:
            info = hub.model_info(repo_id, revision=revision)
            revision, paths = (
                info.sha,
                [file.rfilename for file in info.siblings or () if role_of(file.rfilename)],
            )
        cached = [hub.try_to_load_from_cache(repo_id, path, revision=revision) for path in paths]
        if paths and all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parents[paths[0].count("/")]
        return Path(hub.snapshot_download(repo_id, revision=revision, allow_patterns=paths))
    except Exception as error:  # the hub client's errors, its HTTP library's and the disk's share no base
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(f"cannot download {repo_id}: {cause}. For a local copy, give its folder") from error


def locate(model: ModelProfile, model_dir: Path | None = None, *, with_weights: bool = True) -> Path:
    """The folder given, else the one that the Profile was built from, else a download."""
    if model_dir:
        if not model_dir.is_dir():
            raise BadInput(f"there is no model folder at {model_dir}")
        return model_dir
    if model.model_dir and model.model_dir.is_dir():
        return model.model_dir
    source = model.manifest.source
    if not source.source_uri.startswith("hf://"):
        raise BadInput(
            f"the Profile of {model.name} was built from a folder that is not here; give it with --model"
        )
    return download(
        source.repo_id, source.revision, [file.path for file in _needed(model.manifest, with_weights)]
    )


def verified_folder(model: ModelProfile, model_dir: Path | None = None, *, with_weights: bool = True) -> Path:
    """The model's folder, with its weights and tokenizer hashed against the manifest."""
    folder = locate(model, model_dir, with_weights=with_weights)
    problem = next(find_problems(model.manifest, folder, with_weights=with_weights), None)
    require(not problem, "model-files", f"{folder} is not {model.name}: {problem}")
    return folder
