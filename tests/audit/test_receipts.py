import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from support.audits import altered, having, scalars
from support.tasks import run_verifier
from support.values import random_values
from verifier.audit.evidence import Exhibit, Sources
from verifier.audit.run import audit
from verifier.audit.trace import trace
from verifier.errors import BadInput

# The row that must fail when a field changes. The longest matching start of its path counts.
ROWS = {
    **dict.fromkeys(("chain_id", "task_id", "task_hash", "verify_round", "task"), "task"),
    **{name: name for name in ("verifier_value_root", "commit_hash", "metric_root", "summary", "verdict")},
    **{name: name for name in ("aggregate_proof_hash", "bundle_hash", "profile", "model")},
    "salt": "commit_hash",
    "verifier_address": "verifier_value_root",
    "placeholder": "commit_signature",
    "signatures": "commit_signature",
    "signatures.reveal": "reveal_signature",
    "profile.verification_thresholds": "thresholds",
    "profile.manifest_hash": "thresholds",
    "task.worker_address": "worker_values",
    "task.generated_token_count": "values",
    "task.generation_params_digest": "metric_root",
    "task.required_evidence_commitments.0": "worker_values",
    # Only the Task folder or the chain binds these.
    **{
        f"task.{name}": "task_facts"
        for name in (
            "input_hash",
            "profile_execution_snapshot_hash",
            "infer_receipt_hash",
            "dispatch_",
            "output_",
        )
    },
    "task.required_evidence_commitments.1": "task_facts",
}
UNBOUND = "stack", "timeline", "assessment", "format", "version"
ONE_LEGAL_VALUE = "verification_mode", "token_scope", "numeric_scale", "verifier_evidence_key_commitment"


def bound_fields(document):
    return [
        path
        for path in scalars(document)
        if path[0] not in UNBOUND
        and path[-1] not in ONE_LEGAL_VALUE
        and (path[0], path[-1]) != ("signatures", "schema_version")
    ]


def assert_change_fails_its_row(bench, case, folder, path, number):
    name = ".".join(map(str, path))
    row = ROWS[max((start for start in ROWS if name.startswith(start)), key=len)]
    (folder / "receipt.json").write_text(json.dumps(altered(case.json(), path, number)))
    sources = Sources(case.task_dir if row == "task_facts" else None, str(bench.folder / "profile"))
    dossier = audit(folder, sources, differences=True)
    assert row in having(dossier, "FAIL"), name
    assert not dossier.ok


def test_a_whole_receipt_passes_every_offline_row(signed):
    dossier = signed.audit(strict=True)
    assert dossier.ok
    assert set(having(dossier, "SKIPPED")) == {"replay", "chain"}
    assert len(having(dossier, "PASS")) == len(dossier.checks) - 2


def test_changing_each_bound_field_fails_its_row(bench, signed, tmp_path):
    paths = bound_fields(signed.json())
    assert len(paths) > 120
    for path in paths:
        assert_change_fails_its_row(bench, signed, signed.save(tmp_path), path, 0)


@given(data=st.data())
def test_changing_any_bit_of_a_bound_field_fails_its_row(bench, signed, data):
    path = data.draw(st.sampled_from(bound_fields(signed.json())))
    folder = signed.save(bench.folder / "altered")
    assert_change_fails_its_row(bench, signed, folder, path, data.draw(st.integers(0, 63)))


@given(data=st.data())
def test_changing_any_array_element_fails_its_side(bench, signed, data):
    file = signed.save(bench.folder / "altered") / "values.safetensors"
    arrays = load_file(file)
    name = data.draw(st.sampled_from(sorted(arrays)))
    flat = arrays[name].reshape(-1)
    bit = data.draw(st.integers(0, 8 * flat.itemsize - 1))
    flat.view(f"u{flat.itemsize}")[data.draw(st.integers(0, len(flat) - 1))] ^= 1 << bit
    save_file(arrays, file)
    assert ("worker_values" if name.startswith("worker_") else "verifier_value_root") in having(
        signed.audit(file.parent, differences=True, show_text=True), "FAIL"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {name: array[:-1] for name, array in a.items()}, "generated_token_count"),
        (lambda a: {name: array[:0] for name, array in a.items()}, "generated_token_count"),
        (lambda a: a | {"rank": a["rank"][:-1]}, "rank is not an integer array of shape"),
        (lambda a: a | {"logprob_fp": a["logprob_fp"] / 1}, "logprob_fp is not an integer array"),
        (lambda a: {n: x[:, :-1].copy() if x.ndim == 2 else x for n, x in a.items()}, "required_top_k"),
        (lambda a: a | {"missing": np.ones_like(a["missing"])}, "both missing and finite"),
        (lambda a: a | {"top_ids": a["top_ids"] * 0}, "repeats a token"),
        (lambda a: a | {"finite": a["finite"] * 0}, "yet holds a value"),
    ],
)
def test_illegal_values_fail_with_their_cause(signed, tmp_path, command, change, cause):
    file = signed.save(tmp_path) / "values.safetensors"
    save_file(change(load_file(file)), file)
    ran = command("audit", tmp_path, "--json", "--out", tmp_path / "dossier.html")
    row = json.loads(ran.out)["checks"][0]
    assert (ran.code, row["id"], row["status"]) == (1, "values", "FAIL")
    assert cause in row["detail"]


def test_stripped_signatures_do_not_pass_as_a_placeholder(signed, tmp_path):
    for placeholder in (True, False):
        folder = signed.save(tmp_path, signed.receipt.replace(signatures=None, placeholder=placeholder))
        assert set(having(audit(folder), "FAIL")) == {"commit_signature", "reveal_signature"}


def test_missing_commitments_fail_without_a_crash(signed, tmp_path):
    facts = signed.receipt.task.replace(required_evidence_commitments=())
    assert "task" in having(signed.audit(signed.save(tmp_path, signed.receipt.replace(task=facts))), "FAIL")


@pytest.mark.parametrize("name", ["receipt.json", "values.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d[: len(d) // 2],
        lambda d: d[:-2],
        lambda d: b"",
        lambda d: b'{"a": 1}',
        lambda d: b"[" * 10**5,
    ],
)
def test_a_truncated_or_foreign_file_exits_2(signed, tmp_path, command, name, damage):
    file = signed.save(tmp_path) / name
    file.write_bytes(damage(file.read_bytes()))
    ran = command("audit", tmp_path, "--json")
    assert ran.code == 2
    assert name in json.loads(ran.out)["error"]


def test_model_weights_are_not_a_values_file(signed, tmp_path):
    save_file({"weight": np.ones(3)}, signed.save(tmp_path) / "values.safetensors")
    with pytest.raises(BadInput, match="not a valid values file"):
        audit(tmp_path)


def test_a_name_that_every_leaf_would_hash_is_bounded(signed, tmp_path):
    with pytest.raises(BadInput, match="over 256 bytes"):
        audit(signed.save(tmp_path, signed.receipt.replace(chain_id="x" * 10**6)))


def test_a_receipt_saved_with_a_bom_and_crlf_reads_by_its_file(signed, tmp_path):
    file = signed.save(tmp_path) / "receipt.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert signed.audit(file).checks == signed.audit().checks


def test_pruned_values_are_unavailable_and_fail_only_strictly(signed, tmp_path, command):
    (signed.save(tmp_path) / "values.safetensors").unlink()
    dossier = signed.audit(tmp_path)
    unavailable = having(dossier, "UNAVAILABLE")
    assert set(unavailable) == {"values", "verifier_value_root", "worker_values", "metric_root", "summary"}
    assert all(check.by_hand for check in unavailable.values())
    assert {"commit_hash", "reveal_signature", "task_tokens"} <= set(having(dossier, "PASS"))
    assert "That the metrics follow from the committed values." in dossier.does_not_prove
    assert command("audit", tmp_path).code == 0
    assert command("audit", tmp_path, "--strict").code == 1


def test_thresholds_are_not_vouched_for_without_their_manifest(signed):
    dossier = audit(signed.folder)
    assert set(having(dossier, "UNAVAILABLE")) == {"thresholds", "model"}
    assert any("thresholds" in statement for statement in dossier.does_not_prove)
    assert not any("thresholds" in statement for statement in dossier.proves)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("input", "task_input"),
        ("output", "task_output"),
        ("tokens/input_token_ids", "task_tokens"),
        ("values/worker_values", "task_values"),
    ],
)
def test_an_altered_task_object_fails_its_row(bench, name, row):
    case = bench.case()
    data = (case.task_dir / name).read_bytes()
    (case.task_dir / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert next(iter(having(case.audit(), "FAIL"))) == row


def test_another_tasks_folder_fails(bench, signed):
    assert "task_facts" in having(audit(signed.folder, Sources(bench.case().task_dir)), "FAIL")


def test_an_empty_output_is_audited_and_drawn(bench, tmp_path, command):
    case = bench.case("")
    for arguments in (("audit", "--show-text", "--out", tmp_path / "d.html"), ("trace", "--top-k")):
        assert command(*arguments, case.folder, "--task", case.task_dir).code == 0


def test_an_offline_audit_imports_nothing_heavy(signed, tmp_path):
    arguments = "audit", signed.folder, "--task", signed.task_dir, "--show-text", "--out", tmp_path / "d.html"
    command = [sys.executable, "-X", "importtime", "-m", "verifier", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "httpx", "sqlite3"}


@pytest.mark.parametrize("text", ["", "x", "An answer with several unpaired nodes."])
def test_llms_txt_is_enough_to_reproduce_the_roots(bench, text):
    case = bench.case(text, blank=0.2, ours=lambda theirs: random_values(99, theirs.token_ids, 8, blank=0.1))
    script, receipt = Path(__file__).with_name("from_llms_txt.py"), case.receipt
    ran = subprocess.run([sys.executable, "-I", "-S", script, case.folder], capture_output=True, check=True)
    worker_commitment = receipt.task.required_evidence_commitments[0].evidence_hash_or_root
    expected = receipt.verifier_value_root, receipt.commit_hash, receipt.metric_root, worker_commitment
    assert ran.stdout.decode().split() == [value.hex() for value in expected]
    assert len(script.read_text().splitlines()) < 80


def test_a_values_file_of_8_gib_is_refused_unread(signed, tmp_path):
    os.truncate(signed.save(tmp_path) / "values.safetensors", 8 << 30)  # sparse
    done = run_verifier(
        "audit", tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    )
    assert (done.returncode, "the limit is 1,073,741,824" in done.stderr) == (2, True)


def test_llms_txt_and_the_audit_hold_the_exact_difference(bench, tmp_path):
    worker = random_values(0, bench.encode("hi"), 8)
    worker.logprob_fp[1] = 2**63 - 1
    case = bench.case("hi", values=worker, ours=lambda theirs: random_values(0, theirs.token_ids, 8))
    assert case.audit(differences=True).abs_diff_fp[1] == 2**63 - 1 - int(case.ours.logprob_fp[1])
    assert trace(Exhibit.read(case.folder))["positions"][0]["position"] == 1
    script = Path(__file__).with_name("from_llms_txt.py")
    assert case.receipt.metric_root.hex() in subprocess.check_output(
        [sys.executable, script, case.folder], text=True
    )
    # Calling it version 1 does not bring the capped difference back.
    assert case.audit(case.save(tmp_path, case.receipt.replace(version=1)), strict=True).ok
