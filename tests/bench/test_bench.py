import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support.checkpoints import FAMILIES, FP8_SETTINGS, keep_transformers_off_fla
from verifier.bench.workloads import MULTI_TURN, NAMES, Tokens, count_tokens
from verifier.cli.app import app
from verifier.devnet.tiny import write_tiny_model
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput

TINY = FAMILIES["qwen3_5"] | {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 128,
    "max_position_embeddings": 256,
    "quantization_config": FP8_SETTINGS,
}


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "--device", "cpu", "--repeats", "1", *arguments], catch_exceptions=False
    )


def test_a_shape_reports_every_figure_as_json(monkeypatch):
    keep_transformers_off_fla()
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    report = json.loads(bench("--shape", "tiny", "--largest", "--json").stdout)
    assert [row["workload"] for row in report["rows"]] == ["chat", "long-prompt", "long-output", "mixed"]
    assert all(row[key] > 0 for row in report["rows"] for key in ("ours", "transformers", "floor"))
    assert report["multi_turn"]["tasks"] == 16 and report["largest"]["output_tokens"] == 128
    assert report["host_us_per_token"] > 0 and report["small_task_ms"] > 0 and report["top_k"] == 20


def test_a_profile_is_timed_on_its_own_weights_and_only_multi_turn_reuses_a_prefix(tmp_path):
    write_tiny_model(tmp_path / "model").save(tmp_path / "profile")
    arguments = "--profile", str(tmp_path / "profile"), "--workload", "chat", "--no-transformers"
    report = json.loads(bench(*arguments, "--workload", MULTI_TURN, "--repeats", "2", "--json").stdout)
    assert report["weights"] == "real" and report["rows"][0]["transformers"] is None
    assert report["rows"][0]["computed_share"] == pytest.approx(255 / 256)  # the last token is never read
    assert report["multi_turn"]["computed_share"] < 0.5
    assert "chat" in bench(*arguments).stdout


def test_another_engine_is_timed_beside_the_one_in_process(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    arguments = "--shape", "tiny", "--workload", "chat", "--no-transformers", "--engine", "supervised"
    (row,) = json.loads(bench(*arguments, "--json").stdout)["rows"]
    assert 0 < row["one_engine"] != row["ours"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "huge"], "the shapes are"),
        (["--workload", "poetry"], "the workloads are"),
        (["--shape", "qwen3-8b", "--profile", "smollm2-135m"], "give one of them"),
        (["--model", "."], "needs --profile"),
        (["--replicas", "2"], "for the ray engine"),
    ],
)
def test_a_bad_choice_names_the_good_ones(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        bench(*arguments)


def test_the_gpu_workloads_have_their_stated_sizes_and_never_repeat():
    tokens = Tokens(248_320, 262_144, on_cpu=False)
    assert [len(part) for part in tokens.largest()] == [131_072, 131_072]
    assert count_tokens(tokens.run(MULTI_TURN)) == 16 * sum(1024 + 384 * turn for turn in range(1, 9))
    for name in NAMES:
        assert not np.array_equal(tokens.run(name)[0][0], tokens.run(name)[0][0])
