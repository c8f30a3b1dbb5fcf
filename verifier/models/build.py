"""Make a manifest and a Profile from a Hugging Face folder or repository."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from verifier.errors import BadInput
from verifier.files import read_json
from verifier.models.folder import describe_files, download
from verifier.models.manifest import Artifacts, Manifest, file_list_hashes, model_hash
from verifier.models.profiles import ModelProfile, load_profile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.addresses import address_text
from verifier.protocol.framing import ZERO32, canonical_json
from verifier.protocol.profile import MAX_TOP_K, REPO_ID, derive_model_id

LOCAL_CHAIN_ID = "trueopen-devnet-1"
NO_PROPOSER = address_text(bytes(20))


def _artifacts(folder: Path) -> Artifacts:
    def hashed(domain: str, *names: str, otherwise: bytes | None = None) -> bytes:
        payload = next(
            ((folder / name).read_bytes() for name in names if (folder / name).exists()), otherwise
        )
        return ZERO32 if payload is None else model_hash(domain, payload)

    template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    quantization = read_json(folder / "config.json", optional=True).get("quantization_config")
    files = describe_files(folder)
    return Artifacts(
        files=files,
        **file_list_hashes(files),
        model_config_hash=hashed("CONFIG_V1", "config.json"),
        generation_config_hash=hashed("GENERATION_CONFIG_V1", "generation_config.json"),
        tokenizer_config_hash=hashed("TOKENIZER_CONFIG_V1", "tokenizer_config.json"),
        chat_template_hash=hashed(
            "CHAT_TEMPLATE_V1",
            "chat_template.jinja",
            otherwise=template.encode() if isinstance(template, str) else None,
        ),
        quant_config_hash=hashed(
            "QUANT_CONFIG_V1",
            "quantization_config.json",
            "quant_config.json",
            otherwise=canonical_json(quantization) if quantization else None,
        ),
    )


def _count_parameters(path: Path) -> int:
    try:
        with safe_open(path, "numpy") as tensors:
            return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise BadInput(f"{path} is not a safetensors file: {error}") from None


def _model_facts(folder: Path) -> tuple[list[int], dict[str, Any]]:
    """The EOS ids, and the manifest's summary of the config."""
    config = read_json(folder / "config.json", optional=True)
    text = config.get("text_config", config)
    eos = read_json(folder / "generation_config.json", optional=True).get(
        "eos_token_id", text.get("eos_token_id")
    )
    if eos is None:
        raise BadInput(f"neither generation_config.json nor config.json in {folder} gives an eos_token_id")
    # A consolidated file is the same weights again, in their publisher's own layout.
    shards = (path for path in folder.glob("*.safetensors") if not path.name.startswith("consolidated"))
    parameters = sum(map(_count_parameters, shards))
    experts = text.get("num_experts") or text.get("num_local_experts") or 0
    method = (config.get("quantization_config") or {}).get("quant_method", "none")
    return sorted(set(eos if isinstance(eos, list) else [eos])), {
        "architecture": "causal_lm",
        "model_type": config.get("model_type", ""),
        "modality": ["TEXT"],
        "context_length": text.get("max_position_embeddings", 0),
        "total_params": parameters,
        "active_params": parameters,
        "moe": {
            "enabled": experts > 0,
            "num_experts": experts,
            "num_experts_per_tok": text.get("num_experts_per_tok", 0) if experts else 0,
        },
        "quantization": {"bits": 0, "method": method.upper()},
    }


def _fetch(source: str, revision: str | None) -> tuple[Path, str, bool]:
    """The folder, its repository's name, and whether it can be downloaded again."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not REPO_ID.fullmatch(source) or source.startswith("."):
            raise BadInput(f"{source} is neither a folder nor a repository name of the form owner/name")
        return download(source, revision), source, True
    folder = folder.resolve()
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}$", folder.as_posix()):
        return folder, "/".join(cached.groups()), True
    return folder, "local/" + re.sub(r"[^A-Za-z0-9._-]", "-", folder.name), False


def build_profile(
    source: str,
    *,
    revision: str | None = None,
    top_k: int = 20,
    version: int = 1,
    chain_id: str = LOCAL_CHAIN_ID,
    proposer: str = NO_PROPOSER,
    check: Callable[[Path], None] | None = None,
) -> ModelProfile:
    """Whatever the model's files do not decide, the bounds included, is as on the testnet.

    `check` may refuse the folder before its files are hashed.
    """
    if not 1 <= top_k <= MAX_TOP_K:
        raise BadInput(f"K is {top_k}; it must be between 1 and {MAX_TOP_K}")
    folder, repo_id, on_hub = _fetch(source, revision)
    for needed in ("config.json", "tokenizer.json", "*.safetensors"):
        if not any(folder.glob(needed)):
            raise BadInput(f"{source} has no {needed}, so it is not a model that can be verified")
    if check:
        check(folder)
    try:
        model_id = derive_model_id(chain_id, "HUGGINGFACE", repo_id, proposer)
    except ValueError as error:
        raise BadInput(f"cannot derive the model id: {error}") from None
    eos_token_ids, summary = _model_facts(folder)
    revision = folder.name if on_hub else revision or "local"

    draft = load_profile("qwen3.8-27b-fp8").manifest.model_dump()
    draft |= {"artifacts": _artifacts(folder), "model_config_summary": summary}
    draft |= {"tool_calling": {}, "reasoning_parsing": {}}
    draft["identity"] = {
        "model_id": model_id,
        "profile_version": version,
        "previous_profile_version": version - 1,
        "display_name": repo_id.split("/")[1],
    }
    uri = f"{'hf' if on_hub else 'local'}://{repo_id}@{revision}"
    draft["source"] |= {"repo_id": repo_id, "revision": revision, "source_uri": uri}
    vectors = next((file.path for file in draft["artifacts"].files if file.role == "DECODE_VECTORS"), "")
    draft["output_decoding"] = {"eos_token_ids": eos_token_ids, "decode_vectors_path": vectors}
    draft["metadata"]["license_ref"] = ""
    draft["runtime_requirements"] |= {"required_top_k": top_k, "recommended_engine_version": "any"}
    draft["verification_profile"]["metrics"]["compared_top_k"] = top_k
    manifest = Manifest.model_validate(draft)
    manifest = manifest.replace(verification_profile=manifest.profile(ZERO32).verification_profile)
    Tokenizer(folder, manifest.output_decoding)  # refuses one that could not decode an output
    return replace(ModelProfile.from_manifest(manifest.canonical()), model_dir=None if on_hub else folder)
