"""Any change to a stored document gives a result or one of our own errors."""

import json
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier.audit.run import Sources, audit
from verifier.errors import InvalidEvidence, VerifierError
from verifier.protocol.bundles import BundleManifest
from verifier.protocol.generation import GenerationParams
from verifier.task.checks import open_task
from verifier.task.folder import read_task, task_profile
from verifier.task.receipt import unpack_values

STORED = Path(__file__).parents[1] / "formats" / "version-2"
ODD = [None, True, 0, -1, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 10**400, 0.5, float("nan"), [], [[]], {}]
ODD += ["", "0", "ab" * 32, "\0", "\ud800", "\u2028", "\x1b[2J", "x" * 70_000, "0001-01-01T00:00:00+23:00"]


def places(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [place for key, child in children for place in ((*path, key), *places(child, (*path, key)))]


def changed(original):
    """One value anywhere in the JSON is replaced or removed, and the rest stays valid and canonical."""

    @st.composite
    def documents(draw):
        document = json.loads(original)
        *path, key = draw(st.sampled_from(places(document)))
        holder = reduce(getitem, path, document)
        if draw(st.integers(0, 5)):
            holder[key] = draw(st.sampled_from(ODD))
        else:
            del holder[key]
        return json.dumps(document, separators=(",", ":")).encode()

    return st.lists(documents(), min_size=3, max_size=3)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("fuzz") / "stored")


@pytest.mark.parametrize("name", ["task/task.json", "task/profile/profile.json", "receipt/receipt.json"])
@given(data=st.data())
def test_a_changed_document_is_checked_and_audited_or_refused(copy, name, data):
    original, task = (STORED / name).read_bytes(), copy / "task"
    try:
        for document in data.draw(changed(original)):
            (copy / name).write_bytes(document)
            with suppress(VerifierError):
                profile = task_profile(task, {}).profile
                assert open_task(read_task(task, profile), profile)[0].generated.tolist() == [40, 41, 42]
            with suppress(VerifierError):
                assert json.loads(audit(str(copy / "receipt"), Sources(task=task)).model_dump_json())[
                    "checks"
                ]
    finally:
        (copy / name).write_bytes(original)


@pytest.mark.parametrize(
    ("name", "kind"), [("manifest.json", BundleManifest), ("generation_params", GenerationParams)]
)
@given(data=st.data())
def test_changed_committed_json_is_refused_or_encodes_back_the_same(name, kind, data):
    for document in data.draw(changed((STORED / "task" / "tokens" / name).read_bytes())):
        try:
            assert kind.from_canonical(document, "check").canonical() == document
        except InvalidEvidence as error:
            assert len(str(error)) < 1000


@given(st.data())
def test_a_values_file_with_a_changed_header_is_read_or_refused(data):
    original = (STORED / "receipt" / "values.safetensors").read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    retyped = st.sampled_from([b"F64", b"U64", b"C64", b"F4"]).map(
        lambda to: original[8:end].replace(b"I64", to)
    )
    for header in (*data.draw(changed(original[8:end])), data.draw(retyped)):
        with suppress(VerifierError):
            assert (
                len(unpack_values(len(header).to_bytes(8, "little") + header + original[end:], "file")) == 3
            )
