import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from verifier.cli.engines import chosen_engine
from verifier.engine.interface import EngineConfig
from verifier.engine.remote import cluster
from verifier.errors import BadInput, InvalidEvidence


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (("tgi", None, None), "no engine 'tgi'"),
        (("vllm", None, None), "--engine-url"),
        (("vllm", None, None, "localhost:8000"), "must begin with http"),
        (("ray", None, None, "http://127.0.0.1:8000"), "is for --engine vllm"),
        ((None, None, 2), "for the ray engine"),
        (("supervised", "127.0.0.1:6379", None), "for the ray engine"),
        (("ray", "ray://127.0.0.1:10001", None), "HOST:PORT"),
        (("Ray", None, 0), "limits"),
        (("ray", None, 257), "limits"),
    ],
)
def test_bad_choice_is_refused_before_anything_starts(tiny_profile, choice, message):
    with pytest.raises(BadInput, match=message):
        chosen_engine(tiny_profile, *choice)


def test_missing_extra_is_named(tiny_profile, monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    with pytest.raises(BadInput, match=r"\.\[ray\]"):
        chosen_engine(tiny_profile, "ray", None, None)


def test_ray_chooses_the_gpus(tiny_profile):
    with pytest.raises(BadInput, match="CUDA_VISIBLE_DEVICES"):
        chosen_engine(tiny_profile, "ray", None, None)(EngineConfig(Path(), "cuda:1"))


def test_child_checks_the_files_that_it_loads(tiny_profile, tmp_path):
    folder = shutil.copytree(tiny_profile.model_dir, tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with (
        chosen_engine(tiny_profile, "supervised", None, None)(EngineConfig(folder, "cpu")) as engine,
        pytest.raises(InvalidEvidence, match="SHA-256"),
    ):
        engine.wait_ready(90)


def test_replica_without_the_nodes_path_finds_the_model_itself(tiny_profile, tiny_verifier, tmp_path):
    build = chosen_engine(tiny_profile, "ray", None, None).keywords["build"]
    with build(EngineConfig(tmp_path / "only-on-the-node", "cpu")) as engine:
        assert replace(engine.info, memory=None) == replace(tiny_verifier.scorer.info, memory=None)
