"""What a release stored opens whole in every later one. Never regenerate these files: add a version.

`version-1-saturated` was written by the first release too. Its Worker committed the largest int64,
which that release capped in the metric leaf.
"""

import json
import shutil
from pathlib import Path

import pytest

from support.audits import having
from verifier import Verifier
from verifier.audit.dossier import Dossier
from verifier.audit.run import Sources, audit
from verifier.stored import read_document, write_document
from verifier.task.checks import open_task
from verifier.task.folder import read_task, task_profile
from verifier.task.receipt import read_receipt


def each_with(name):
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"version-*/{name}"))
    assert folders
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: folder.name)


@each_with("task")
def test_the_task_folder_and_its_profile_pass_their_checks(stored):
    profile = task_profile(stored / "task", {}).profile
    tokens, _ = open_task(read_task(stored / "task", profile), profile)
    assert tokens.generated.tolist() == [40, 41, 42]


@each_with("task")
def test_the_task_is_verified_again(stored, tiny_profile):
    with Verifier(
        task_profile(stored / "task", {}), model_dir=tiny_profile.model_dir, device="cpu"
    ) as verifier:
        receipt = verifier.verify(stored / "task").receipt
    assert (receipt.task, receipt.summary.finite_count) == (read_receipt(stored / "receipt").task, 3)


@each_with("opening.json")
def test_the_opening_passes_its_audit(stored):
    assert audit(stored / "opening.json", Sources(profile=str(stored / "task/profile")), strict=True).ok


@each_with("dossier.json")
def test_the_dossier_opens_whole(stored):
    opened = read_document(Dossier, stored / "dossier.json").model_dump(mode="json", exclude_unset=True)
    assert opened == json.loads((stored / "dossier.json").read_bytes())


@each_with("uncompared")
def test_the_last_resorts_receipt_passes_its_audit(stored):
    dossier = audit(stored / "uncompared", Sources(task=stored / "task"), strict=True)
    assert (dossier.ok, bool(dossier.uncompared)) == (True, True)


def test_a_capped_difference_holds_in_version_1_alone(tmp_path):
    folder = shutil.copytree(
        Path(__file__).with_name("version-1-saturated") / "receipt", tmp_path / "receipt"
    )
    assert "capped" in having(audit(folder), "PASS")["metric_root"].detail
    write_document(read_receipt(folder).replace(version=2), folder / "receipt.json")
    assert set(having(audit(folder), "FAIL")) == {"metric_root"}


@each_with("receipt")
def test_the_receipt_passes_its_audit(stored):
    assert audit(str(stored / "receipt"), Sources(task=stored / "task"), strict=True).ok
