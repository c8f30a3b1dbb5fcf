"""The model manifest, V4: the files of a model, how its output is decoded, and a copy of its Profile."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, ValidationError, field_validator

from verifier.errors import BadInput
from verifier.protocol.framing import canonical_json, hash_payload
from verifier.protocol.generation import strictly_ascending
from verifier.protocol.profile import (
    BatchVerification,
    GenerationType,
    Profile,
    Thresholds,
    VerificationProfile,
    derive_evidence_schema_hash,
)
from verifier.protocol.records import U32, U64, Items, PrefixedHash, Record, explain, json_value

MAX_MANIFEST_BYTES = 4 << 20
TOKENIZER_ROLES = "TOKENIZER", "TOKENIZER_CONFIG", "CHAT_TEMPLATE"
Section = dict[str, JsonValue]  # descriptive: kept, and not interpreted


def model_hash(domain: str, payload: bytes) -> bytes:
    return hash_payload(f"TRUEOPEN_MODEL_{domain}", payload)


def manifest_hash(data: bytes) -> bytes:
    return model_hash("MANIFEST_V4", data)


class ModelFile(Record):
    digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
    path: str
    role: str
    size_bytes: U64

    @field_validator("path")
    @classmethod
    def _stays_in_the_folder(cls, path: str) -> str:
        pure = PurePosixPath(path)
        if pure.is_absolute() or ".." in pure.parts or str(pure) != path or set(path) & {"\\", "\0"}:
            raise ValueError("must be a plain relative path inside the model folder")
        return path


def file_list_hashes(files: tuple[ModelFile, ...]) -> dict[str, bytes]:
    """The three hashes that follow from the list alone."""
    tokenizer = [file.model_dump() for file in files if file.role in TOKENIZER_ROLES]
    weights = [file.model_dump(exclude={"role"}) for file in files if file.role == "WEIGHT_SHARD"]
    return {
        "file_manifest_hash": model_hash("FILE_MANIFEST_V1", canonical_json([f.model_dump() for f in files])),
        "tokenizer_hash": model_hash("TOKENIZER_BUNDLE_V1", canonical_json(tokenizer)),
        "model_weight_digest": model_hash("WEIGHT_BUNDLE_V1", canonical_json(weights)),
    }


class Artifacts(Record):
    files: Annotated[Items[ModelFile], Field(min_length=1)]
    file_manifest_hash: PrefixedHash
    tokenizer_hash: PrefixedHash
    model_weight_digest: PrefixedHash
    model_config_hash: PrefixedHash
    generation_config_hash: PrefixedHash
    tokenizer_config_hash: PrefixedHash
    chat_template_hash: PrefixedHash
    quant_config_hash: PrefixedHash

    def model_post_init(self, _: object) -> None:
        strictly_ascending(tuple(file.path for file in self.files))
        for name, derived in file_list_hashes(self.files).items():
            if getattr(self, name) != derived:
                raise ValueError(f"{name} is not the hash of the files listed")


class Identity(Record):
    model_id: PrefixedHash
    profile_version: Annotated[U32, Field(ge=1)]
    previous_profile_version: U32
    display_name: str


class Source(Record):
    provider: str
    repo_id: str
    repo_type: str
    resolver_version: str
    revision: str
    source_uri: str


class OutputDecoding(Record):
    decoder: Literal["HF_TOKENIZERS_V1"] = "HF_TOKENIZERS_V1"
    strip_trailing_eos: Literal[True] = True
    render_special_tokens: Literal[True] = True
    clean_up_tokenization_spaces: Literal[False] = False
    eos_token_ids: Annotated[Items[U32], Field(min_length=1), AfterValidator(strictly_ascending)]
    decode_vectors_path: str = ""


class RuntimeRequirements(Record):
    model_config = ConfigDict(extra="allow")
    required_top_k: U32


class ProfileSpec(Record):
    model_config = ConfigDict(extra="allow")
    generation_type: GenerationType
    schema_hash: PrefixedHash
    require_encrypted: Literal[False]


class Manifest(Record):
    manifest_version: Literal[4]
    identity: Identity
    source: Source
    artifacts: Artifacts
    output_decoding: OutputDecoding
    runtime_requirements: RuntimeRequirements
    profile_spec: ProfileSpec
    verification_profile: VerificationProfile
    verification_thresholds: Thresholds
    batch_verification: BatchVerification
    tool_calling: Section
    reasoning_parsing: Section
    pricing_profile: Section
    timeout_bootstrap_profile: Section
    model_config_summary: Section
    metadata: Section

    def model_post_init(self, _: object) -> None:
        listed = [file.path for file in self.artifacts.files if file.role == "DECODE_VECTORS"]
        if self.output_decoding.decode_vectors_path not in ("", *listed):
            raise ValueError("decode_vectors_path is not a DECODE_VECTORS file of the manifest")

    def profile(self, own_hash: bytes) -> Profile:
        """The Profile that this manifest describes, with its schema hash derived, not copied.

        Published manifests hold a placeholder there. On a network the chain's Profile is used instead.
        """
        stated = Profile(
            model_id=self.identity.model_id,
            profile_version=self.identity.profile_version,
            manifest_hash=own_hash,
            tokenizer_hash=self.artifacts.tokenizer_hash,
            schema_hash=self.profile_spec.schema_hash,
            required_top_k=self.runtime_requirements.required_top_k,
            generation_type=self.profile_spec.generation_type,
            verification_profile=self.verification_profile,
            verification_thresholds=self.verification_thresholds,
            batch_verification=self.batch_verification,
        )
        derived = self.verification_profile.replace(evidence_schema_hash=derive_evidence_schema_hash(stated))
        return stated.replace(verification_profile=derived)


def parse_manifest(data: bytes) -> Manifest:
    if len(data) > MAX_MANIFEST_BYTES:
        raise BadInput(f"the model manifest has {len(data):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}")
    try:
        manifest = Manifest.model_validate(json_value(data))
    except ValidationError as error:
        raise BadInput(f"the model manifest is not valid: {explain(error)}") from None
    # The manifest's canonical form, unlike the wire's, may leave these two characters unescaped.
    if manifest.canonical() != data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029"):
        raise BadInput(
            "the model manifest is not canonical JSON; its bytes are hashed, so do not reformat it"
        )
    return manifest
