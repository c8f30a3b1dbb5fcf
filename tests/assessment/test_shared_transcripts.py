"""SmolLM2's transcripts from vLLM, llama.cpp and eight kinds of cheat. Each is scored once."""

from collections import defaultdict
from functools import reduce
from itertools import accumulate
from random import Random

import numpy as np
import pytest

from support.assessment import checked, judged, statuses, without
from support.shared import transcripts
from verifier.engine.local import LocalEngine
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import Decision
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.calibration import calibrate

LINES = transcripts()


class RememberingEngine(LocalEngine):
    def __init__(self, config):
        super().__init__(config)
        self.futures = {}

    def submit(self, request):
        probes = None if request.probe_ids is None else request.probe_ids.tobytes()
        key = request.prompt.tobytes(), request.output.tobytes(), probes, request.sampling
        if key not in self.futures:
            self.futures[key] = super().submit(request)
        return self.futures[key]


@pytest.fixture(scope="module")
def verifier():
    with Verifier("smollm2-135m", engine=RememberingEngine) as verifier:
        yield verifier


def kind(line):
    return f"{line['class']}/{line['variant']}"


def is_greedy(line):
    return line["sampling"]["temperature"] == 0


def is_long(line):
    return len(line["generated_token_ids"]) >= 16


def task(line):
    return line["id"].split("/", 2)[2]


HONEST_OUTPUTS = [(task(line), line["generated_token_ids"]) for line in LINES if line["class"] == "honest"]
# The same answers under a seed that did not draw them. They are not fitted.
MISSEEDED = [
    line | {"class": f"misseeded {line['class']}", "sampling": line["sampling"] | {"seed": 900 + number}}
    for number, line in enumerate(LINES)
    if line["class"] in ("honest", "forged-tokens") and is_long(line) and not is_greedy(line)
]


def is_forgery(line):
    """One that no honest engine gave too."""
    return "forged" in line["class"] and (task(line), line["generated_token_ids"]) not in HONEST_OUTPUTS


def assert_detection_rates(decisions):
    """`decisions` has one for each of LINES."""

    def share(wanted, chosen):
        picked = [d for line, d in zip(LINES, decisions, strict=True) if is_long(line) and chosen(line)]
        assert len(picked) >= 20
        return np.mean([decision in wanted for decision in picked])

    def flagged(chosen):
        return share(("rejected", "needs_review"), chosen)

    for engine in ("honest/vllm", "honest/llama.cpp"):
        assert share(("rejected",), lambda line, engine=engine: kind(line) == engine) == 0
        assert share(("approved",), lambda line, engine=engine: kind(line) == engine) >= 0.9
    for cheat in ("other-model/360m", "quantised/int4", "quantised/fp8"):
        assert flagged(lambda line, cheat=cheat: kind(line) == cheat) == 1
    assert flagged(lambda line: line["class"] == "altered-prompt") >= 0.9
    assert flagged(lambda line: kind(line) == "quantised/int8") >= 0.55
    assert flagged(lambda line: is_forgery(line) and is_greedy(line)) == 1
    assert flagged(lambda line: is_forgery(line) and not is_greedy(line)) >= 0.95


def assert_bundled_profile_separates(verifier):
    blind = [without(line, "id", "class", "variant", "engine", "peer_prefill") for line in LINES]
    results, totals = checked(verifier, *blind)
    assert totals["checked"] == len(LINES)
    assert_detection_rates([result["decision"] for result in results])
    for line, result in zip(LINES, results, strict=True):
        if line["class"] == "honest":
            assert result["verdict"] == ("PASS" if len(line["logprobs"]) >= 6 else "INCONCLUSIVE"), line["id"]
            assert result["decision"] != "rejected", line["id"]
        if line["class"] == "other-model":
            assert result["verdict"] == "REJECT", line["id"]
        if line["class"] == "forged-tokens" and is_long(line):
            assert result["verdict"] == "PASS", line["id"]


def assert_pools_separate(held_out):
    sampled = defaultdict(list)
    for line, result in zip(LINES, held_out, strict=True):
        if is_long(line) and not is_greedy(line):
            sampled[kind(line)].append(result.assessment)
    for name in ("honest/vllm", "honest/llama.cpp", "forged-tokens/int4", "forged-tokens/360m"):
        for eight in (sampled[name][:8], sampled[name][-8:]):
            record = reduce(WorkerRecord.with_task, eight, WorkerRecord())
            assert record.decision == ("approved" if name.startswith("honest") else "rejected"), name


def assert_a_wrong_seed_accuses_nobody_and_saves_no_forger(held_out):
    decided = [(line, result.assessment.decision) for line, result in zip(MISSEEDED, held_out, strict=True)]
    assert "rejected" not in {decision for line, decision in decided if "honest" in line["class"]}
    assert np.mean([decision != "approved" for line, decision in decided if is_forgery(line)]) >= 0.9


def tasks_until_rejected(held_out, name):
    """In 200 random orders, from the tokens alone, as if an honest prefill had given the logprobs."""
    tasks = [
        result.assessment.replace(decision=Decision.APPROVED, sampling_evidence=None)
        for line, result in zip(LINES, held_out, strict=True)
        if kind(line) == name and is_long(line)
    ]
    orders = (Random(seed).sample(tasks, len(tasks)) for seed in range(200))
    lives = (accumulate(order, WorkerRecord.with_task, initial=WorkerRecord()) for order in orders)
    return [next((record.tasks for record in life if record.convicted), np.inf) for life in lives]


def assert_close_to_vllm_prefill(held_out):
    differences = [
        np.abs(result.sample.scored.scores.logprob - line["peer_prefill"]["logprobs"])
        for line, result in zip(LINES, held_out, strict=True)
        if "peer_prefill" in line
    ]
    assert len(differences) == 32
    assert np.concatenate(differences).mean() <= 0.03


# One test, so that parallel runs do not each score the whole file.
def test_honest_transcripts_pass_and_cheats_are_caught_with_bundled_and_held_out_bounds(verifier):
    assert_bundled_profile_separates(verifier)
    judged_apart = calibrate(LINES + MISSEEDED, verifier).held_out
    held_out = judged_apart[: len(LINES)]
    assert_a_wrong_seed_accuses_nobody_and_saves_no_forger(judged_apart[len(LINES) :])
    # The one worst order of the 200 moves by several Tasks with the processor's rounding.
    assert np.quantile(tasks_until_rejected(held_out, "quantised/fp8"), 0.98) <= 16
    assert min(tasks_until_rejected(held_out, "honest/vllm")) == np.inf
    assert_detection_rates([result.assessment.decision for result in held_out])
    assert_pools_separate(held_out)
    assert_close_to_vllm_prefill(held_out)


def honest(name):
    return next(line for line in LINES if line["id"] == f"honest/vllm/{name}")


def test_claims_shifted_by_one_position_fail(verifier):
    line = honest("poem/t0.0")
    shifted = {key: line[key][1:] + line[key][:1] for key in ("logprobs", "top_ids", "top_logprobs")}
    result = judged(verifier, line | shifted)
    assert (result["verdict"], result["decision"]) == ("REJECT", "rejected")


@pytest.mark.parametrize("positions", [[0], [1, 3]])
def test_spikes_of_29_nats_in_the_first_tokens_do_not_convict(verifier, positions):
    line = honest("json/t0.0")
    rows = [
        [row[0], *(x - 29 for x in row[1:])] if place in positions else row
        for place, row in enumerate(line["top_logprobs"])
    ]
    result = judged(verifier, line | {"top_logprobs": rows})
    assert result["decision"] == "needs_review"
    assert [name for name, status in statuses(result).items() if status == "review"] == ["spike"]


def test_greedy_output_sold_as_sampled_needs_review(verifier):
    line = honest("science/t0.0")
    result = judged(verifier, line | {"sampling": line["sampling"] | {"temperature": 1.0}})
    assert (result["decision"], statuses(result)["variety"]) == ("needs_review", "review")


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"top_p": 0.3}, {"temperature": 0.05}])
def test_tokens_that_the_settings_exclude_are_rejected(verifier, setting):
    line = honest("science/t1.0")
    result = judged(verifier, line | {"sampling": line["sampling"] | setting})
    assert (statuses(result)["excluded"], result["grade"]) == ("fail", "E1")


def test_vllm_pairs_that_name_tokens_by_their_text_are_approved(verifier):
    line, decode = honest("poem/t0.0"), verifier.tokenizer.decode
    rows = zip(
        line["generated_token_ids"], line["logprobs"], line["top_ids"], line["top_logprobs"], strict=True
    )
    content = [
        {
            "token": decode([token]),
            "logprob": logprob,
            "top_logprobs": [{"token": decode([id]), "logprob": x} for id, x in zip(ids, top, strict=True)],
        }
        for token, logprob, ids, top in rows
    ]
    choice = {
        "message": {"content": line["text"]},
        "token_ids": line["generated_token_ids"],
        "logprobs": {"content": content},
        "finish_reason": line["finish_reason"],
    }
    pair = {
        "request": {"messages": line["messages"], **line["sampling"]},
        "response": {"id": line["id"], "prompt_token_ids": line["input_token_ids"], "choices": [choice]},
    }
    assert judged(verifier, pair) == judged(verifier, line)
    assert judged(verifier, pair)["decision"] == "approved"
