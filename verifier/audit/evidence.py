"""A receipt as someone else's claim: read without trust, with what each row needs worked out once."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

from verifier.audit.rows import NoSource, NotApplicable, expect, expect_equal
from verifier.errors import BadInput, InvalidEvidence
from verifier.models.profiles import ModelProfile, find_bundled, load_profile
from verifier.protocol.bundles import Bundle
from verifier.protocol.comparison import Comparison, compare
from verifier.protocol.metric_tree import Binding
from verifier.protocol.profile import MAX_TOP_K, require_supported
from verifier.protocol.result import verifier_bundle
from verifier.protocol.values import Scope, Values
from verifier.stored import read_document
from verifier.task.checks import check_facts, open_tokens
from verifier.task.data import TaskData, Tokens
from verifier.task.folder import read_task, task_profile
from verifier.task.receipt import MAX_VALUES_BYTES, RECEIPT_FILE, VALUES_FILE, Receipt, read_values

MAX_NAME_BYTES = 256  # every leaf repeats the chain id and the version names


@dataclass(frozen=True)
class Sources:
    """Whatever the auditor has besides the receipt."""

    task: Path | None = None
    profile: str | None = None
    model_dir: Path | None = None
    device: str | None = None
    chain: tuple[str, ...] = ()  # REST endpoints
    state_dir: Path | None = None  # a node's, to find its own duties by the start of their ids
    ca_file: Path | None = None  # trusted for the endpoints, beside the public authorities
    weight_memory: int | str | None = None


def receipt_file(path: Path) -> Path:
    return path / RECEIPT_FILE if path.is_dir() else path


def _has_our_arrays(path: Path) -> bool:
    try:
        if path.stat().st_size > MAX_VALUES_BYTES:  # opening it would map it whole
            return False
        with safe_open(path, "numpy") as file:
            return {field.name for field in fields(Values)} <= set(file.keys())
    except (SafetensorError, OSError):
        return False


def _read_values(folder: Path) -> tuple[Values, Values] | InvalidEvidence | None:
    """A whole file with wrong arrays is a failed check. A truncated or foreign one is bad input."""
    if not (folder / VALUES_FILE).exists():
        return None
    try:
        return read_values(folder)
    except BadInput as error:
        if (folder / VALUES_FILE).is_file() and _has_our_arrays(folder / VALUES_FILE):
            return InvalidEvidence("values", str(error).replace(str(folder / VALUES_FILE), VALUES_FILE))
        raise


@dataclass(frozen=True, repr=False)
class Exhibit:
    """A property raises what makes a row FAIL or UNAVAILABLE, so each row fails with what it rests on."""

    receipt: Receipt
    stored: tuple[Values, Values] | InvalidEvidence | None = None  # ours and the Worker's; None once pruned
    sources: Sources = Sources()

    def __post_init__(self) -> None:
        names = [
            self.receipt.chain_id,
            *(name for name in vars(self.binding).values() if isinstance(name, str)),
        ]
        if any(len(name.encode()) > MAX_NAME_BYTES for name in names):
            raise BadInput(f"the receipt has a chain id or version name of over {MAX_NAME_BYTES} bytes")

    @classmethod
    def read(cls, path: Path, sources: Sources | None = None) -> Self:
        """`path` is a receipt's folder or its receipt.json."""
        file = receipt_file(path)
        return cls(read_document(Receipt, file), _read_values(file.parent), sources or Sources())

    @cached_property
    def scope(self) -> Scope:
        receipt = self.receipt
        named = {name: getattr(receipt, name) for name in Scope.model_fields if name != "operator"}
        return Scope(operator=receipt.verifier_address, **named)

    @cached_property
    def binding(self) -> Binding:
        return Binding.of(self.receipt.task, self.receipt.profile)

    @cached_property
    def bundle(self) -> Bundle:
        receipt = self.receipt
        expect_equal(
            "the summary's leaf count",
            receipt.summary.leaf_count,
            min(receipt.task.generated_token_count, 2**32 - 1),
            "generated_token_count is",
        )
        return verifier_bundle(
            receipt.task, receipt.profile, receipt.verifier_address, receipt.metric_root, receipt.summary
        )

    def require_coherent(self) -> None:
        """The Task's facts and the Profile are fit for the checks that take them as given."""
        require_supported(self.receipt.profile)
        check_facts(self.receipt.task, self.receipt.profile)

    def require_legal(self, values: Values, whose: str) -> Values:
        top_k = self.receipt.profile.required_top_k
        expect(top_k <= MAX_TOP_K, f"required_top_k is {top_k}, above {MAX_TOP_K}")
        expect_equal(f"the width of {whose} lists", values.top_k, top_k, "required_top_k is")
        try:
            values.require_legal("values")
        except InvalidEvidence as failure:
            raise InvalidEvidence("values", f"in {whose} values, {failure.reason}") from None
        return values

    def _side(self, index: int, whose: str) -> Values:
        if self.stored is None:
            raise NoSource(
                f"the receipt has no {VALUES_FILE}; a node prunes it after retention",
                f"Ask the Verifier for {VALUES_FILE}, or for an opening of the position in doubt.",
            )
        if isinstance(self.stored, InvalidEvidence):
            raise self.stored
        values, count = self.stored[index], self.receipt.task.generated_token_count
        expect_equal(f"the number of {whose} values", len(values), count, "generated_token_count is")
        return self.require_legal(values, whose)

    @cached_property
    def ours(self) -> Values:
        return self._side(0, "the Verifier's")

    @cached_property
    def worker(self) -> Values:
        if self.receipt.uncompared is not None:
            raise NotApplicable("nothing was compared, so the receipt holds none of the Worker's values")
        return self._side(1, "the Worker's")

    @cached_property
    def comparison(self) -> Comparison:
        return self.compare(self.worker if self.receipt.uncompared is None else None, self.ours)

    def compare(self, worker: Values | None, ours: Values) -> Comparison:
        """By the rule of the release that wrote the receipt. Version 1 never met a Task with a ticket."""
        saturated = self.receipt.version == 1 and not self.receipt.task.dispatch_ticket_hash
        return replace(compare(worker, ours, self.receipt.profile.metrics), saturated=saturated)

    @cached_property
    def task(self) -> TaskData:
        assert self.sources.task
        self.require_coherent()
        return read_task(self.sources.task, self.receipt.profile)

    @cached_property
    def tokens(self) -> Tokens:
        return open_tokens(self.receipt.task, self.receipt.profile, self.task.tokens)

    @cached_property
    def model(self) -> ModelProfile:
        """The Profile and manifest that were named, else the Task folder's, else a bundled one."""
        wanted = self.receipt.profile.manifest_hash
        if self.sources.profile:
            model = load_profile(self.sources.profile)
        elif self.sources.task:
            model = task_profile(self.sources.task, {})
        elif bundled := find_bundled(wanted):
            model = bundled
        else:
            raise NoSource(
                f"no bundled Profile has the manifest {wanted.hex()}",
                "Get that Profile's folder or manifest.json, and name it with --profile.",
            )
        expect_equal("profile.manifest_hash", wanted, model.profile.manifest_hash, "the one at hand has")
        return model
