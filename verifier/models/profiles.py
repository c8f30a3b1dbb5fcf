"""A Profile together with its manifest, and the folder that stores the two."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Self

from verifier.errors import BadInput, require
from verifier.files import read_bounded, write_file
from verifier.models.manifest import MAX_MANIFEST_BYTES, Manifest, manifest_hash, parse_manifest
from verifier.protocol.judgment import require_judgeable
from verifier.protocol.profile import Profile, Thresholds, require_supported
from verifier.stored import Document, read_document, write_document

BUNDLED = Path(str(files("verifier_profiles")))


class ProfileFile(Document):
    format: str = "verifier-profile"
    version: int = 1
    profile: Profile
    model_dir: Path | None = None  # where the model was when the Profile was built from a folder


@dataclass(frozen=True)
class ModelProfile:
    """Settings come from `profile`, and only the files and the decoding rule from `manifest`."""

    profile: Profile
    manifest_bytes: bytes
    folder: Path | None = None  # holds the local files that go with it, such as the assessment's bounds
    model_dir: Path | None = None

    def __post_init__(self) -> None:
        profile = self.profile
        is_its_manifest = manifest_hash(self.manifest_bytes) == profile.manifest_hash
        require(
            is_its_manifest, "profile-manifest", "the manifest does not hash to the Profile's manifest_hash"
        )
        require(
            self.manifest.artifacts.tokenizer_hash == profile.tokenizer_hash,
            "tokenizer-hash",
            "the manifest's tokenizer files do not hash to the Profile's tokenizer_hash",
        )
        require_supported(profile)
        require_judgeable(profile.metrics, profile.verification_thresholds)

    def __repr__(self) -> str:
        return f"ModelProfile({self.name!r})"

    @cached_property
    def manifest(self) -> Manifest:
        return parse_manifest(self.manifest_bytes)

    @property
    def name(self) -> str:
        return self.manifest.source.repo_id

    @classmethod
    def from_manifest(cls, data: bytes) -> Self:
        return cls(parse_manifest(data).profile(manifest_hash(data)), data)

    def with_thresholds(self, thresholds: Thresholds) -> Self:
        """The manifest holds a copy of the bounds, so it and its hash change with them."""
        data = self.manifest.replace(verification_thresholds=thresholds).canonical()
        profile = self.profile.replace(verification_thresholds=thresholds, manifest_hash=manifest_hash(data))
        return replace(self, profile=profile, manifest_bytes=data)

    def save(self, folder: Path, mode: int = 0o644) -> None:
        write_file(folder / "manifest.json", self.manifest_bytes, mode=mode)
        document = ProfileFile(profile=self.profile, model_dir=self.model_dir)
        write_document(document, folder / "profile.json", mode=mode)


def bundled_names() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED.glob("*/profile.json"))


def load_profile(name_or_path: str | Path) -> ModelProfile:
    """A bundled name, a Profile folder, its profile.json, or a bare manifest."""
    name = str(name_or_path).lower()
    path = Path(os.path.expanduser(name_or_path))  # noqa: PTH111, since Path's own raises for an unknown user
    if isinstance(name_or_path, str) and name in bundled_names():
        path = BUNDLED / name
    if not path.exists():
        raise BadInput(f"no Profile at {path}; the bundled ones are {', '.join(bundled_names())}")
    if path.is_file() and not (path.name in ("profile.json", "manifest.json") and _is_profile(path.parent)):
        return ModelProfile.from_manifest(read_bounded(path, MAX_MANIFEST_BYTES))
    folder = path if path.is_dir() else path.parent
    stored = read_document(ProfileFile, folder / "profile.json")
    data = read_bounded(folder / "manifest.json", MAX_MANIFEST_BYTES)
    return ModelProfile(stored.profile, data, folder, stored.model_dir)


def _is_profile(folder: Path) -> bool:
    return (folder / "profile.json").exists()


def find_bundled(wanted_manifest_hash: bytes) -> ModelProfile | None:
    for name in bundled_names():
        if manifest_hash((BUNDLED / name / "manifest.json").read_bytes()) == wanted_manifest_hash:
            return load_profile(name)
    return None
