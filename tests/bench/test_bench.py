import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from support.checkpoints import FAMILIES, FP8_SETTINGS, tiny_model
from verifier.bench.baseline import batches, hidden_states, score
from verifier.bench.seeds import replay_costs
from verifier.bench.timing import take_turns, times_as_fast
from verifier.bench.workloads import MULTI_TURN, NAMES, Tokens, count_tokens
from verifier.cli.app import app
from verifier.devnet.tiny import write_tiny_model
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput
from verifier.task.assessment.bounds import Bounds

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
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    report = json.loads(bench("--shape", "tiny", "--largest", "--json").stdout)
    assert [row["workload"] for row in report["rows"]] == ["chat", "long-prompt", "long-output", "mixed"]
    assert all(row[key] > 0 for row in report["rows"] for key in ("ours", "transformers", "floor"))
    assert report["multi_turn"]["tasks"] == 16 and report["largest"]["output_tokens"] == 128
    assert report["host_us_per_token"] > 0 and report["small_task_ms"] > 0 and report["top_k"] == 20
    chat = report["rows"][0]
    assert chat["ratios"] == {
        rival: pytest.approx(chat["ours"] / chat[rival]) for rival in ("transformers", "floor")
    }
    assert list(report["transformers_setup"]["batch_tokens"]) == [row["workload"] for row in report["rows"]]
    assert report["floor_libraries"] and list(report["seed_replay"]) == ["unknown", "hashed", "torch-cpu"]


def test_a_profile_is_timed_on_its_own_weights_and_only_multi_turn_reuses_a_prefix(tmp_path):
    write_tiny_model(tmp_path / "model").save(tmp_path / "profile")
    arguments = "--profile", str(tmp_path / "profile"), "--workload", "chat", "--no-transformers"
    report = json.loads(bench(*arguments, "--workload", MULTI_TURN, "--repeats", "2", "--json").stdout)
    assert report["weights"] == "real" and report["rows"][0]["transformers"] is None
    assert report["rows"][0]["computed_share"] == pytest.approx(255 / 256)  # the last token is never read
    assert report["multi_turn"]["computed_share"] < 0.5
    table = bench(*arguments, "--weight-memory", "0").stdout
    assert "streamed (of resident)" in table and "the value roots are the same" in table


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
        (["--against", "http://127.0.0.1:1"], "needs the model's --profile"),
        (["--concurrency", "4"], "for the server of --against"),
        (["--weight-memory", "1GB"], "needs --profile"),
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


def test_rivals_go_first_in_turn_and_a_slow_spell_cancels_in_the_ratio():
    calls = []

    def rival(name, cost):
        return lambda slowness: calls.append(name) or cost * slowness

    times = take_turns({"a": rival("a", 1), "b": rival("b", 3)}, [1, 10, 2])
    assert "".join(calls) == "abbaab" and times == {"a": [1, 10, 2], "b": [3, 30, 6]}
    assert times_as_fast([1, 10, 4], [3, 30, 6]) == 3  # the medians' own ratio is 1.5


def test_the_batched_baseline_gives_what_one_task_a_call_gives():
    model, tokens = tiny_model(), Tokens(300, 256, on_cpu=True)
    tasks = [(tokens.ids(prompt), tokens.ids(output)) for prompt, output in ((9, 30), (3, 4), (30, 11))]
    batch, short = batches(tasks, 100)
    assert [len(batch), len(short)] == [2, 1] and len(batches(tasks, 1)) == 3
    logprobs, _, top_ids = score(model, batch, hidden_states(model, batch), 5, step=16)
    wholes = [torch.from_numpy(np.concatenate(task).astype(np.int64)) for task in batch]
    alone = [
        model(ids[None]).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        for ids, (prompt, _) in zip(wholes, batch, strict=True)
    ]
    expected, emitted = torch.cat(alone), np.concatenate([output for _, output in batch]).astype(np.int64)
    torch.testing.assert_close(logprobs, expected[range(41), emitted])
    assert torch.equal(top_ids, expected.topk(5).indices)


def test_each_case_of_seed_replay_is_the_one_that_it_is_named_for():
    tokens = Tokens(2000, 256, on_cpu=True)
    costs = replay_costs([(tokens.ids(9), tokens.ids(128))], 1.0, 2000, 16, Bounds())
    found = {name: cost.sampler for name, cost in costs.items()}
    assert found == {"unknown": None, "hashed": "SGLang's Murmur hash", "torch-cpu": "torch's CPU race"}
