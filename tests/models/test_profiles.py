import json
import os
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tasks import run_verifier
from verifier.devnet.tiny import write_tiny_model
from verifier.errors import BadInput, InvalidEvidence
from verifier.models import hashing
from verifier.models.build import build_profile
from verifier.models.folder import find_problems, verified_folder
from verifier.models.manifest import parse_manifest
from verifier.models.profiles import ModelProfile, load_profile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.framing import canonical_json


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "model")


def test_the_bundled_smollm2_profile_is_what_build_gives():
    bundled = load_profile("smollm2-135m")
    built = build_profile(bundled.name, revision=bundled.manifest.source.revision, top_k=16)
    assert built.with_thresholds(bundled.profile.verification_thresholds).profile == bundled.profile


def test_a_saved_profile_loads_by_any_of_its_paths(model, tmp_path):
    model.save(tmp_path / "p")
    shutil.copy(tmp_path / "p/manifest.json", tmp_path / "alone.json")
    for path in ("p", "p/profile.json", "p/manifest.json", "alone.json"):
        assert load_profile(str(tmp_path / path)).profile == model.profile


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_changed_file_is_found_even_with_its_time_set_back(model, name):
    time.sleep(0.06)
    assert verified_folder(model) == model.model_dir
    path = model.model_dir / name
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InvalidEvidence, match=f"{name} does not have the manifest's SHA-256"):
        verified_folder(model)


def test_a_restart_does_not_read_the_weights_again(model, monkeypatch):
    time.sleep(0.06)
    verified_folder(model)
    monkeypatch.setattr(hashing, "_read", lambda *_: pytest.fail("a file was read again"))
    assert verified_folder(model) == model.model_dir


def test_missing_and_stray_files_are_named(model):
    (model.model_dir / "generation_config.json").unlink()
    for stray in ("extra.safetensors", "README.md", "training_args.bin"):
        (model.model_dir / stray).write_bytes(b"x")
    problems = list(find_problems(model.manifest, model.model_dir))
    assert [problem.split()[0] for problem in problems] == ["extra.safetensors", "generation_config.json"]


@pytest.mark.parametrize("path", ["../x", "/etc/passwd", "a/../../x", "a\\b"])
def test_a_manifest_path_that_leaves_the_folder_is_refused(model, path):
    manifest = json.loads(model.manifest_bytes)
    manifest["artifacts"]["files"][0]["path"] = path
    with pytest.raises(BadInput, match="inside the model folder"):
        parse_manifest(canonical_json(manifest))


def test_a_reformatted_manifest_is_refused_with_the_reason(model):
    with pytest.raises(BadInput, match="do not reformat"):
        parse_manifest(model.manifest_bytes + b"\n")


@given(st.data())
def test_a_damaged_manifest_raises_only_our_errors(data):
    original = load_profile("smollm2-135m").manifest_bytes
    at = data.draw(st.integers(0, len(original) - 1))
    patch = data.draw(
        st.binary(max_size=3) | st.sampled_from([b"null", b"1e999", b"[" * 5000, b"-1", b"NaN"])
    )
    damaged = original[:at] + patch + original[at + data.draw(st.integers(0, 8)) :]
    try:
        assert ModelProfile.from_manifest(damaged).manifest.canonical() == damaged
    except (BadInput, InvalidEvidence) as error:
        assert len(str(error)) < 1000


def test_bounds_that_the_chain_could_not_judge_are_refused(model):
    overlapping = model.profile.verification_thresholds.replace(reject_union_js_p99_min=1)
    with pytest.raises(InvalidEvidence, match="not strictly beyond"):
        model.with_thresholds(overlapping)


def test_decode_vectors_must_be_reproduced(model):
    folder = model.model_dir
    ids = Tokenizer(folder, model.manifest.output_decoding).backend.encode("hi").ids
    cases = [{"token_ids": [*ids, 257], "expected_bytes_hex": text.hex()} for text in (b"hi", b"ho")]
    (folder / "decode_vectors.json").write_text(json.dumps(cases))
    with pytest.raises(InvalidEvidence, match="case 1"):
        Tokenizer(folder, build_profile(str(folder)).manifest.output_decoding)


def test_profile_build_and_verify_from_the_command_line(model, tmp_path):
    build = "profile", "build", model.model_dir, "--out", tmp_path / "p", "--top-k", 8, "--json"
    assert json.loads(run_verifier(*build).stdout)["manifest_hash"] == model.profile.manifest_hash.hex()
    assert run_verifier(*build).returncode == 2
    assert run_verifier("profile", "verify", tmp_path / "p").returncode == 0
    (model.model_dir / "tokenizer.json").write_text("{}")
    done = run_verifier("profile", "verify", model.model_dir, "--profile", tmp_path / "p", "--json")
    assert (done.returncode, json.loads(done.stdout)["problems"][0].split()[0]) == (1, "tokenizer.json")
