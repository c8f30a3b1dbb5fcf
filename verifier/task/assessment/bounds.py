"""The assessment's bounds. The chain has no place for them, so they lie beside the Profile."""

from typing import Annotated

from pydantic import Field

from verifier.errors import BadInput
from verifier.models.profiles import ModelProfile
from verifier.protocol.records import Hash, Record
from verifier.stored import Document, read_document

BOUNDS_FILE = "assessment.json"
DEFAULT_REJECTION_RATE, MAX_REJECTION_RATE = 0.001, 0.01
REJECTING_TESTS = 5  # model, opening, level, sampling and seed share the false-rejection rate
Nats = Annotated[float, Field(gt=0, le=1e6)]


class Limit(Record):
    review: Nats
    reject: Nats | None = None


class Fit(Record):
    """What the bounds were fitted to."""

    weight_digest: Hash
    top_k: int
    false_rejection_rate: Annotated[float, Field(ge=1e-9, le=MAX_REJECTION_RATE)]
    transcripts: int
    prompts: int


class Bounds(Document):
    """The defaults suit a small bf16 model with room to spare. With no `fit`, no statistic rejects."""

    format: str = "verifier-assessment-bounds"
    version: int = 2
    fit: Fit | None = None
    model: Limit = Limit(review=0.11)
    opening: Limit = Limit(review=0.12)
    level: Limit = Limit(review=0.2)
    spike: Limit = Limit(review=1.0)
    logit_gap: Nats = 0.5  # how far honest engines disagree on the distance between two close tokens
    flip_scale: Nats | None = None  # honest noise flips a lead of x at odds of exp(-x / this) at most
    seeds_replay: bool = False  # every honest seeded transcript did, so one that does not deserves a look


def load_bounds(model: ModelProfile) -> Bounds:
    if not model.folder or not (path := model.folder / BOUNDS_FILE).exists():
        return Bounds()
    bounds = read_document(Bounds, path)
    ours = model.manifest.artifacts.model_weight_digest, model.profile.required_top_k
    if bounds.fit and (bounds.fit.weight_digest, bounds.fit.top_k) != ours:
        raise BadInput(f"{path} was fitted to other weights or another K; calibrate again, or remove it")
    return bounds
