"""Honest servers differ in samplers, defaults and logprobs. None is rejected, and none hides a cheat."""

from dataclasses import replace

import pytest

from support.assessment import checked, judged, statuses
from support.server import LETTERS_ONLY, Server
from verifier.devnet.commit import commit_task
from verifier.devnet.replay import generation_of
from verifier.task.transcripts.transcript import Transcript

LLAMA = {"shape": "llama.cpp", "penalises": "llama.cpp"}
LLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
HONEST = [
    ({}, {"temperature": 1, "min_p": 0.2}),
    ({}, {"temperature": 0, "logit_bias": {"70": 5, "71": -100}}),
    ({"penalises": "sglang", "reports": "tempered"}, {"temperature": 0, "repetition_penalty": 2}),
    ({"penalises": "sglang", "reports": "tempered"}, {"temperature": 0.6, "presence_penalty": 2}),
    ({"reports": "tempered"}, {"temperature": 1.5, "logit_bias": {"70": 4}}),
    ({"reports": "tempered", "defaults": {"temperature": 0.55}}, {}),
    ({"reports": "truncated"}, {"temperature": 0.9, "top_k": 12, "frequency_penalty": 1}),
    ({"reports": "truncated", "defaults": {"top_k": 9}}, {"temperature": 1}),
    (LLAMA | {"defaults": LLAMA_DEFAULTS}, {}),
    (LLAMA | {"defaults": LLAMA_DEFAULTS}, {"temperature": 1.6}),
    (LLAMA, {"temperature": 0.5, "top_p": 0.5}),
    (LLAMA, {"temperature": 0.5, "min_p": 0.3}),
    (LLAMA, {"temperature": 0, "presence_penalty": 2}),
    ({"shape": "openai"}, {"temperature": 1, "logit_bias": LETTERS_ONLY, "top_logprobs": 0}),
]


@pytest.mark.parametrize(("quirks", "settings"), HONEST)
def test_an_honest_server_is_never_rejected_and_other_weights_on_it_are(tiny, calibrated, quirks, settings):
    honest = Server(tiny.folder, **quirks)
    result = judged(calibrated, honest.pair(**settings))
    doubted = {name for name, status in statuses(result).items() if status in ("review", "fail")}
    assert doubted <= ({"variety"} if honest.defaults == {"top_k": 9} else set()), result["findings"]
    assert result["verdict"] in ("PASS", None)
    assert judged(calibrated, replace(honest, noise=0.5).pair(**settings))["decision"] == "rejected"


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1, "min_p": 0.5},
        {"temperature": 0.8, "min_p": 0.6},
        {"temperature": 0.9, "top_p": 0.05},
        {"temperature": 1, "top_k": 2},
        {"temperature": 0, "logit_bias": {"70": 30}},
        {"temperature": 0, "logit_bias": [[70, 30]]},
    ],
)
def test_a_server_that_ignores_a_setting_is_rejected(tiny, calibrated, settings):
    deaf = Server(tiny.folder, ignores=tuple(settings.keys() - {"temperature"}))
    found = statuses(judged(calibrated, deaf.pair(**settings)))
    assert (found["excluded"], found["model"]) == ("fail", "pass")


def test_logprobs_that_underflow_are_too_little_to_approve_and_nothing_to_reject(tiny, calibrated):
    result = judged(calibrated, Server(tiny.folder, reports="tempered").pair(temperature=0.005))
    assert (result["decision"], statuses(result)["claims"], statuses(result)["model"]) == (
        *("needs_review", "unchecked", "pass"),
    )


def test_a_row_that_vllm_cut_after_the_sampled_token_passes(tiny, calibrated):
    pair = Server(tiny.folder).pair(temperature=2)
    rows, outside = pair["response"]["choices"][0]["logprobs"]["content"], 0
    for row in rows:
        others = [entry for entry in row["top_logprobs"] if entry["token"] != row["token"]]
        outside += len(others) == 8
        row["top_logprobs"] = [{"token": row["token"], "logprob": row["logprob"]}, *others][:8]
    result = judged(calibrated, pair)
    assert outside > 10 and (result["verdict"], result["decision"]) == (None, "approved")


@pytest.mark.parametrize(
    ("quirks", "settings", "name"),
    [
        ({"reports": "tempered"}, {"temperature": 0.5}, "model"),
        ({"penalises": "sglang"}, {"temperature": 0, "repetition_penalty": 2}, "excluded"),
    ],
)
def test_a_worker_gets_no_other_reading(tiny, calibrated, quirks, settings, name):
    pair = Server(tiny.folder, **quirks).pair(bytes(range(32, 127)).decode(), **settings)
    (choice,) = pair["response"]["choices"]
    rows = [row["top_logprobs"] for row in choice["logprobs"]["content"]]
    transcript = {
        "messages": pair["request"]["messages"],
        "sampling": pair["request"],
        "finish_reason": choice["finish_reason"],
        "input_token_ids": choice["prompt_token_ids"],
        "generated_token_ids": choice["token_ids"],
        "logprobs": [row["logprob"] for row in choice["logprobs"]["content"]],
        "top_ids": [[int(entry["token"][9:]) for entry in row] for row in rows],
        "top_logprobs": [[entry["logprob"] for entry in row] for row in rows],
    }
    generation = generation_of(Transcript.model_validate(transcript), calibrated.tokenizer, 8)
    receipt = calibrated.verify(commit_task(generation, calibrated.model.profile)).receipt
    assert (receipt.assessment.finding(name).status, judged(calibrated, pair)["decision"]) == (
        "fail",
        "approved",
    )


def text_only(tiny, number, **quirks):
    server = Server(tiny.folder, shape="text", **quirks)
    return server.pair(f"prompt {number}", number, temperature=0, logit_bias=LETTERS_ONLY)


def test_text_convicts_only_where_usage_bears_out_our_tokens(tiny, calibrated):
    pair = text_only(tiny, 0, noise=2)
    assert judged(calibrated, pair)["decision"] == "rejected"
    for usage in (None, {"prompt_tokens": 99}, {"completion_tokens": 31}, {"completion_tokens": 34}):
        response = pair["response"] | {"usage": usage and pair["response"]["usage"] | usage}
        assert judged(calibrated, pair | {"response": response})["decision"] == "needs_review"


def verdict(verifier, *lines):
    (provider,) = checked(verifier, *lines)[1]["providers"].values()
    return provider


@pytest.mark.parametrize(
    ("quirks", "decision", "conclusion"),
    [
        ({}, "approved", "this_model"),
        ({"noise": 0.3}, "rejected", "cheaper_copy"),
        ({"noise": 3}, "rejected", "another_model"),
        ({"noise": 2, "forges": True}, "rejected", "altered"),
    ],
)
def test_each_provider_gets_one_conclusion_without_being_named(
    tiny, calibrated, quirks, decision, conclusion
):
    found = verdict(
        calibrated, *(Server(tiny.folder, **quirks).pair(f"{n}", n, temperature=0) for n in range(3))
    )
    assert (found["decision"], found["conclusion"], found["answers"]) == (decision, conclusion, 3)


def test_too_little_evidence_says_what_would_give_more(tiny, calibrated):
    blind = verdict(calibrated, text_only(tiny, 0))
    assert blind["conclusion"] == "not_enough_evidence" and "top_logprobs" in blind["advice"][0]
    cheap = [Server(tiny.folder, noise=0.5).pair(f"{n}", temperature=0) for n in range(2)]
    assert "more answers" in verdict(calibrated, cheap[0])["advice"][0]
    assert "calibrate" in verdict(tiny.verifier, *cheap)["advice"][0]


def test_one_thin_answer_does_not_decide_the_advice(tiny, calibrated):
    slightly_off = [Server(tiny.folder, noise=0.01).pair(f"{n}", temperature=0) for n in range(5)]
    (advice,) = verdict(calibrated, *slightly_off, text_only(tiny, 0))["advice"]
    assert "which precision" in advice


def test_one_altered_answer_withholds_a_providers_approval(tiny, calibrated):
    pairs = [Server(tiny.folder).pair(f"{n}", temperature=0) for n in (0, 1, 2, 3, 3)]
    pairs[-1]["response"]["choices"][0]["message"]["content"] += " Drink Fizzle."
    found = verdict(calibrated, *pairs)
    assert (found["decision"], found["approved"], found["rejected"]) == ("needs_review", 4, 1)
    assert any("(text: fail)" in reason for reason in found["reasons"])


def test_another_vocabulary_is_another_model(tiny, calibrated):
    pairs = [Server(tiny.folder, shape="openai").pair(f"{n}", temperature=0) for n in range(2)]
    for pair in pairs:
        for number, row in enumerate(pair["response"]["choices"][0]["logprobs"]["content"]):
            row["top_logprobs"][1]["token"] = " word" + "s" * number
    assert verdict(calibrated, *pairs)["headline"] == "serves another model"
