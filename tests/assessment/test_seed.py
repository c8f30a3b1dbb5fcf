"""Seed replay, against the engines' own samplers and against honest engines that leave their noise."""

import json
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from support.seeds import (
    BOUNDS,
    PROMPT,
    RECORDED_ROWS,
    RECORDED_SEED,
    RECORDED_TEMPERATURE,
    VOCABULARY,
    blurred,
    made_up_logits,
    seed_test,
)
from verifier.engine.interface import Sampling
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import Assessment, Decision, Grade
from verifier.task.assessment.seed import bits
from verifier.task.assessment.seed.samplers import SAMPLERS

WINNERS = json.loads(Path(__file__).with_name("winners.json").read_text())
RELEASES = {
    "vllm-0.13.0": "vLLM's Philox hash",
    "vllm-0.16.0": "vLLM's Philox hash",
    "vllm-0.19.1": "vLLM's 64-bit Philox hash",
    "vllm-0.22.1": "vLLM's Philox hash",
    "vllm-0.25.1": "vLLM's flipped Philox hash",
    "vllm-0.29.0": "vLLM's flipped Philox hash",
    "vllm-0.33.0": "vLLM's Murmur hash",
    "vllm-0.36.0": "vLLM's Murmur hash",
    "sglang-0.5.5": "SGLang's first hash",
    "sglang-0.5.5 sorted": "SGLang's first hash of ranks",
    "sglang-1.0.1": "SGLang's Murmur hash",
    "sglang-1.0.1 sorted": "SGLang's Murmur hash of ranks",
}
SETTINGS = [
    Sampling(1.0),
    Sampling(0.4),
    Sampling(1.5, top_k=5),
    Sampling(0.7, top_k=20, top_p=0.8),
    Sampling(1.0, min_p=0.1),
    Sampling(0.9, repetition_penalty=1.5),
]
LOGITS, SEED = made_up_logits(200), 2**40 + 7


def torch_draws(logits, sampling, seed=SEED, device="cpu"):
    """transformers' processors and `torch.multinomial`, step by step."""
    generator, sequence = torch.Generator(device).manual_seed(seed), PROMPT.tolist()
    cuts = TopKLogitsWarper(sampling.top_k or VOCABULARY), TopPLogitsWarper(sampling.top_p)
    for row in torch.from_numpy(logits)[:, None]:
        row = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(torch.tensor([sequence]), row)
        row = MinPLogitsWarper(sampling.min_p)(None, row / sampling.temperature)
        weights = reduce(lambda row, cut: cut(None, row), cuts, row).softmax(1).to(device)
        sequence.append(int(torch.multinomial(weights, 1, generator=generator)))
    return sequence[len(PROMPT) :]


def llama_draws(logits, sampling, seed=SEED, skips=False):
    words, tokens = iter(np.random.RandomState(seed % 2**32).randint(2**32, size=2 * len(logits))), []
    for row in logits.astype(float):
        ids = np.argsort(-row)[: sampling.top_k or None]
        mass = np.exp(row[ids] - row.max())
        ids = ids[((mass.cumsum() - mass) / mass.sum() < sampling.top_p) & (mass >= sampling.min_p)]
        ids = ids if sampling.top_k or sampling.top_p < 1 else np.sort(ids)
        number = 0 if skips and len(ids) == 1 else (next(words) + next(words) * 2.0**32) / 2**64
        sums = np.exp((row[ids] - row.max()) / sampling.temperature).cumsum()
        tokens.append(ids[np.searchsorted(sums, number * sums[-1])])
    return tokens


def vllm_noise(rows, seed=SEED, salt=0):
    positions = np.arange(rows)[:, None] + len(PROMPT) - 1 + salt
    hashes = bits.murmur(seed % 2**32, seed >> 32, positions, np.arange(VOCABULARY))
    return -np.log(-np.log1p(-(hashes + 0.5) / 2**32))


def status(*arguments, **options):
    return seed_test(*arguments, **options).finding().status


@pytest.mark.parametrize("release", WINNERS)
def test_each_released_kernels_winners_replay_exactly_under_its_own_sampler(release):
    sampling = Sampling(RECORDED_TEMPERATURE)
    test = seed_test(made_up_logits(RECORDED_ROWS), WINNERS[release], sampling, RECORDED_SEED)
    assert test.best.sampler.name == RELEASES[release]
    assert test.best.follows and test.best.replay.is_exact.all()
    assert (test.finding().status, test.finding().worst_positions) == ("pass", ())


def test_the_generators_give_their_published_values():
    assert [int(word) for word in bits.philox(0, 0)] == [0x6627E8D5, 0xE169C58D]  # Random123's known answer
    assert bits.murmur(0).tolist() == [0x2362F9DE]
    assert bits.twister(5489).random_raw(10_000)[-1] == 4123659995  # the C++ standard's


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_torchs_own_draws_replay_exactly(sampling, device):
    best = seed_test(LOGITS, torch_draws(LOGITS, sampling, device=device), sampling, SEED).best
    assert best.sampler.name.startswith(f"torch's {device.upper()} race")
    assert best.replay.is_exact.all()


@pytest.mark.parametrize("draws", [torch_draws, llama_draws])
@pytest.mark.parametrize("sampling", SETTINGS[:5], ids=str)
def test_honest_noise_passes_and_another_model_does_not(draws, sampling):
    assert status(LOGITS, draws(blurred(LOGITS, 0.06), sampling), sampling, SEED) == "pass"
    assert status(LOGITS, draws(blurred(LOGITS, 1.0), sampling), sampling, SEED) in ("review", "fail")


def test_a_forgery_that_follows_the_seed_fails_and_its_tokens_are_marked():
    honest, forged = (np.array(torch_draws(x, Sampling())) for x in (LOGITS, blurred(LOGITS, 1.0)))
    finding = seed_test(LOGITS, forged, Sampling(), SEED).finding()
    assert finding.status == "fail" and finding.statistic > finding.reject_bound
    assert len(finding.worst_positions) > 20
    assert set(finding.worst_positions) <= set(np.flatnonzero(honest != forged))


def test_a_forgery_under_vllms_hash_fails():
    logits = made_up_logits(400)
    assert status(logits, (blurred(logits, 1.5) + vllm_noise(400)).argmax(1), Sampling(), SEED) == "fail"


def test_no_forgery_fails_without_fitted_bounds_or_through_a_guess():
    forged = torch_draws(blurred(LOGITS, 1.0), Sampling())
    assert status(LOGITS, forged, Sampling(), SEED, BOUNDS.replace(fit=None)) == "review"
    assert status(LOGITS, forged, Sampling(), SEED, is_sure=False) == "unchecked"


def test_doubtful_rows_do_not_count():
    tokens, doubtful = np.array(torch_draws(LOGITS, Sampling())), np.arange(len(LOGITS)) % 10 == 0
    tokens[doubtful] = 3
    assert status(LOGITS, tokens, Sampling(), SEED) == "fail"
    assert status(LOGITS, tokens, Sampling(), SEED, doubtful=doubtful) == "pass"


@pytest.mark.parametrize("seed", range(20))
def test_an_unknown_sampler_never_fails(seed):
    logits = made_up_logits(60, seed)
    tokens = (logits + np.random.default_rng(seed).gumbel(size=logits.shape)).argmax(1)
    assert status(logits, tokens, Sampling(), seed) == "review"
    assert status(logits, tokens, Sampling(), seed, BOUNDS.replace(seeds_replay=False)) == "unchecked"


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_nothing_is_checked(seed):
    assert status(LOGITS, torch_draws(LOGITS, Sampling()), Sampling(), seed) == "unchecked"


@pytest.mark.parametrize("draws", [torch_draws, llama_draws])
@pytest.mark.parametrize(
    "hidden", [{"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 20, "top_p": 0.9}]
)
@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_a_servers_own_truncation_never_fails(draws, hidden, temperature):
    tokens = draws(blurred(LOGITS, 0.06), Sampling(temperature, **hidden))
    found = status(LOGITS, tokens, Sampling(temperature), SEED)
    assert found == "pass" if draws is torch_draws else found != "fail"


@pytest.mark.parametrize("skips", [False, True])
def test_llama_cpp_replays_under_its_servers_defaults(skips):
    tokens = llama_draws(blurred(LOGITS, 0.06), Sampling(0.8, 40, 0.95, min_p=0.05), skips=skips)
    test = seed_test(LOGITS, tokens, Sampling(0.8), SEED)
    assert test.finding().status == "pass" and test.best.follows and "llama.cpp" in test.best.sampler.name


@pytest.mark.parametrize("draws", [torch_draws, llama_draws])
def test_a_stream_that_falls_out_of_step_never_fails_or_convicts(draws):
    tokens = [*draws(LOGITS[:160], Sampling()), *draws(LOGITS[160:], Sampling(), seed=5)]
    test = seed_test(LOGITS, tokens, Sampling(), SEED)
    assert test.best.follows and test.finding().status == "review"
    assert not (test.exactness() and test.exactness().is_conclusive)


@pytest.mark.parametrize("is_draft_sampled", [False, True])
@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize("draft_noise", [0.3, 1.0, 2.5])
def test_speculative_decoding_never_fails_or_convicts(is_draft_sampled, drafts, draft_noise):
    """vLLM uses the noise to replace a rejected draft, and for the token after the drafts."""
    logits, random, tokens, accepted = made_up_logits(1000), np.random.default_rng(0), [], drafts
    target, draft = (
        torch.from_numpy(x).double().softmax(1).numpy() for x in (logits, blurred(logits, draft_noise))
    )
    noises = vllm_noise(len(logits)), vllm_noise(len(logits), salt=1 << 30)
    for p, q, noise, draft_own in zip(target, draft, *noises, strict=True):
        q = q if is_draft_sampled else 1.0 * (q == q.max())
        proposed = (np.log(q + 1e-300) + draft_own).argmax()
        if accepted < drafts and random.random() < p[proposed] / q[proposed]:
            token, accepted = proposed, accepted + 1
        else:
            rest = p if accepted == drafts else (p - q).clip(min=0)
            token, accepted = (np.log(rest + 1e-300) + noise).argmax(), 0
        tokens.append(token)
    test = seed_test(logits, tokens, Sampling(), SEED)
    assert test.finding().status == "review"
    assert not (test.exactness() and test.exactness().is_conclusive)


@pytest.mark.parametrize(
    "sampling", [Sampling(1e-4), Sampling(50.0), Sampling(1.0, 2, 1e-6, min_p=1.0)], ids=str
)
@pytest.mark.parametrize("rows", [1, 30])
def test_every_sampler_is_total_on_extreme_settings_and_absurd_tokens(sampling, rows):
    logits = made_up_logits(rows) * 50
    with np.errstate(invalid="raise", divide="raise", over="raise"):
        test = seed_test(logits, logits.argmin(1), sampling, 2**64 - 1)
        assert test.finding().status != "fail"
    assert len({sampler.name for sampler in SAMPLERS}) == len(SAMPLERS)


def pooled_exactness(noise, sampling, tasks, **changes):
    record = WorkerRecord()
    for number in range(tasks):
        logits = made_up_logits(100, number)
        theirs = blurred(logits, noise, number)
        tokens = torch_draws(theirs, sampling, number) if sampling.temperature else theirs.argmax(1)
        test = seed_test(logits, tokens, sampling, number)
        exactness = (
            replace(test, claim=replace(test.claim, prompt=PROMPT + number)).exactness().replace(**changes)
        )
        fields = {"grade": Grade.E3, "decision": Decision.APPROVED, "findings": (), "calibrated": True}
        record = record.with_task(Assessment(exactness=exactness, **fields))
    return record


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0.8)], ids=str)
def test_the_record_convicts_cheaper_weights_from_tokens_alone(sampling):
    honest, cheaper = pooled_exactness(0.07, sampling, 12), pooled_exactness(0.25, sampling, 12)
    assert (honest.decision, cheaper.decision) == ("approved", "rejected")
    assert cheaper.replays.exact < honest.replays.exact < honest.replays.tokens == 1200


def test_flips_that_speculation_could_explain_only_ask_for_review():
    assert pooled_exactness(0.25, Sampling(0), 12, is_conclusive=False).decision == "needs_review"


def test_one_request_is_evidence_once():
    record = pooled_exactness(0.25, Sampling(0), 12, request="the same")
    assert (record.replays.tasks, record.decision) == (1, "approved")


def test_a_record_of_version_1_goes_on():
    stored = (
        '{"version": 1, "approved": 3, "sampled": 1, "sampling_evidence": -2.5, "recent_draws": ["ab12cd34"]}'
    )
    task = Assessment(grade=Grade.E3, decision=Decision.APPROVED, findings=())
    record = WorkerRecord.model_validate_json(stored).with_task(task)
    assert (record.version, record.approved, record.sampling_evidence, record.replays.tasks) == (
        2,
        4,
        -2.5,
        0,
    )
