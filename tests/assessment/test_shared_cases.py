"""Inputs built from public bug reports, and real answers of llama.cpp, on SmolLM2."""

import copy
import gzip
import json

import pytest

from support.assessment import checked, without
from support.shared import shared_path, transcripts
from verifier.errors import BadInput
from verifier.task.pipeline import Verifier


def lines_of(name):
    with gzip.open(shared_path(f"cases/{name}.jsonl.gz"), "rt") as lines:
        return [json.loads(line) for line in lines]


PAIRS, LLAMA = lines_of("pairs"), lines_of("llama.cpp")


@pytest.fixture(scope="module")
def verifier():
    with Verifier("smollm2-135m") as verifier:
        yield verifier


def test_every_pair_gets_its_right_answer(verifier):
    results, _ = checked(verifier, *(without(line, "id", "expect") for line in PAIRS))
    for line, result in zip(PAIRS, results, strict=True):
        assert result["decision"] in line["expect"]["decision"], line["id"]
        assert result["verdict"] in line["expect"].get("verdict", [result["verdict"]]), line["id"]


def test_each_log_is_judged_or_says_what_it_lacks(verifier):
    expected = dict.fromkeys(("native", "sdk-top-5", "streamed"), "approved")
    expected |= dict.fromkeys(("batch-joined", "messages-text", "sdk-plain"), "needs_review")
    for name, decision in expected.items():
        assert verifier.check(shared_path(f"cases/logs/{name}.jsonl")).decision == decision, name
    for name in ("batch-output", "response-only"):
        with pytest.raises(BadInput, match=r"without (the|its) request"):
            verifier.check(shared_path(f"cases/logs/{name}.jsonl"))


def with_logprobs(line, width):
    line = copy.deepcopy(line)
    (choice,) = line["response"]["choices"]
    for row in choice["logprobs"]["content"]:
        del row["top_logprobs"][width or 0 :]
    if width is None:
        choice["logprobs"] = None
    return line


@pytest.mark.parametrize("width", [20, 5, None])
def test_real_llama_cpp_providers_are_told_apart(verifier, width):
    found = verifier.check(with_logprobs(line, width) for line in LLAMA)
    assert not any(r["decision"] == "rejected" for r in found.results if r["provider"] != "q4")
    honest, cheap = ("this_model", "cheaper_copy") if width else ("not_enough_evidence", "another_model")
    conclusions = {name: provider["conclusion"] for name, provider in found.providers.items()}
    assert conclusions == {"honest": honest, "honest-min-p": honest, "q4": cheap}


def as_text(line, decode, most=40):
    """What a server with no ids and no logprobs would have sent."""
    ids = line["generated_token_ids"][:most]
    reason = line["finish_reason"] if len(line["generated_token_ids"]) < most else "length"
    return {
        "request": {"messages": line["messages"], **line["sampling"], "max_tokens": len(ids)},
        "response": {
            "choices": [{"message": {"content": decode(ids)}, "finish_reason": reason}],
            "usage": {"prompt_tokens": len(line["input_token_ids"]), "completion_tokens": len(ids)},
        },
    }


def test_the_text_of_a_dozen_answers_of_a_larger_model_is_rejected(verifier):
    dozen = [line for line in transcripts() if line["class"] == "other-model"][:12]
    assert (
        verifier.check(as_text(line, verifier.tokenizer.output_text) for line in dozen).decision == "rejected"
    )
