"""A new operator gets from a Profile to a calibrated one with no inference server."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.tasks import run_verifier
from verifier.devnet.kinds import WorkerKind
from verifier.devnet.worker import GeneratingWorker, sampling
from verifier.errors import BadInput
from verifier.task.transcripts.calibration import calibrate

MIX = [
    "--temperature",
    "0.7",
    "--temperature",
    "1",
    "--top-k",
    "0",
    "--top-k",
    "20",
    "--device",
    "cpu",
    "--json",
]


@pytest.fixture(scope="module")
def lines(tiny_profile, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcripts")
    prompts = "".join(f"prompt {number}\r\n\r\n" for number in range(12))
    (folder / "prompts").write_bytes(prompts.encode("utf-8-sig"))
    files = "--profile", tiny_profile.folder, "--prompts", folder / "prompts", "--out", folder / "out"
    done = run_verifier(
        "devnet", "transcripts", *files, *["--max-tokens", "20", "--batch-size", "5", "--count", "14"], *MIX
    )
    assert json.loads(done.stdout)["transcripts"] == 14
    assert (folder / "out").stat().st_mode & 0o777 == 0o600
    assert run_verifier("devnet", "transcripts", *files).returncode == 2
    return list(map(json.loads, (folder / "out").read_text().splitlines()))


def test_generated_transcripts_calibrate_a_profile_that_approves_them(tiny_verifier, lines):
    honest = calibrate(lines, tiny_verifier).report()["classes"]["honest"]
    assert (honest["PASS"]["rate"], honest["rejected"]["count"]) == (1, 0)
    assert honest["approved"]["rate"] > 0.8


def test_calibration_says_when_every_line_is_of_another_class(tiny_verifier, lines):
    with pytest.raises(BadInput, match="all 14 name another, such as 'other-model'"):
        calibrate([line | {"class": "other-model"} for line in lines], tiny_verifier)


def test_answers_cycle_through_the_prompts_with_their_own_seeds_and_settings(lines):
    assert [line["messages"][0]["content"] for line in lines] == [f"prompt {n % 12}" for n in range(14)]
    settings = [line["sampling"] for line in lines]
    assert [one["seed"] for one in settings] == list(range(1, 15))
    assert {(one["temperature"], one["top_k"]) for one in settings} == {(0.7, 0), (0.7, 20), (1, 0), (1, 20)}


def test_a_batch_draws_what_transformers_draws_alone_from_the_same_seed(tiny_verifier):
    settings = [(1.0, 0, 1.0), (0.7, 5, 1.0), (1.3, 0, 0.8), (0.5, 40, 0.9)]
    orders = [("word " * seed, sampling(t, seed, k, p)) for seed, (t, k, p) in enumerate(settings)]
    worker = GeneratingWorker(tiny_verifier.tokenizer, 8, "cpu")
    answers = dict(worker.generate_many(orders, WorkerKind.HONEST, 24, 4))
    model = AutoModelForCausalLM.from_pretrained(tiny_verifier.folder)
    for seed, (temperature, top_k, top_p) in enumerate(settings):
        prompt = torch.tensor([answers[seed].prompt_ids])
        torch.manual_seed(seed)
        alone = model.generate(
            prompt, do_sample=True, temperature=temperature, top_k=top_k, top_p=top_p, max_new_tokens=24
        )
        assert alone[0, prompt.shape[1] :].tolist() == answers[seed].generated_ids
