"""Scheduling, the prefix cache and faults, one batch at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.checkpoints import edit_tensors, save_tiny
from support.engines import admit, assert_same_bits, finish, ids, request, score
from verifier.engine.batching.loading import load_runner
from verifier.engine.batching.loop import Loop
from verifier.engine.interface import EngineConfig, Request
from verifier.errors import EngineFault

POISON = 300  # a token whose embedding is NaN


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def folder(request, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), request.param, 301)

    def poison(tensors):
        next(x for name, x in tensors.items() if "embed_tokens" in name)[POISON] = torch.nan

    edit_tensors(folder / "model.safetensors", poison)
    return folder


@pytest.fixture
def runner(folder):
    with torch.inference_mode():
        yield load_runner(EngineConfig(folder, "cpu"))


def watch(runner, limit=10**9):
    """Record each batch's chunk sizes, and run out of memory halfway through any batch past the limit."""
    batches, logits, launch = [], runner.decoder.logits, runner.launch

    def limited(hidden):
        if sum(batches[-1]) > limit:
            raise torch.OutOfMemoryError
        return logits(hidden)

    def recorded(chunks, budget):
        batches.append([chunk.stop - chunk.start for chunk in chunks])
        return launch(chunks, budget)

    runner.decoder.logits, runner.launch = limited, recorded
    return batches


def test_requests_share_batches_up_to_the_budget(runner):
    batches = watch(runner)
    score(runner, *(request(20, 41, seed) for seed in range(9)), batch_tokens=256)
    assert batches == [[60] * 4, [60] * 4, [60]]


def test_an_earlier_deadline_overtakes_a_long_task_between_its_chunks(runner):
    loop, order = Loop(runner, 128), []
    [long] = admit(loop, request(300, 200, deadline=9))
    loop.step()
    futures = [
        long,
        *admit(loop, *(request(100, 29, seed, deadline=at) for seed, at in enumerate((5, 1, 5)))),
    ]
    for index, future in enumerate(futures):
        future.add_done_callback(lambda _, index=index: order.append(index))
    finish(loop)
    assert order == [2, 1, 3, 0]
    assert_same_bits(long.result(), score(runner, request(300, 200))[0])


def test_on_a_device_the_next_batch_is_launched_before_the_last_is_settled(runner):
    loop, batches = Loop(runner, 64), watch(runner)
    loop._mark = lambda: SimpleNamespace(synchronize=lambda: None)
    requests = request(30, 35), request(30, 135)
    first, second = admit(loop, *requests)
    launched_by_then = []
    first.add_done_callback(lambda _: launched_by_then.append(len(batches)))
    finish(loop)
    assert launched_by_then == [2]
    assert_same_bits(second.result(), score(runner, requests[1])[0])


def test_a_cancelled_request_is_dropped_even_halfway(runner):
    loop = Loop(runner, 64)
    started, waiting, kept = admit(loop, request(100, 200), request(50, 50), request(5, 6))
    loop.step()
    assert started.cancel() and waiting.cancel()
    finish(loop)
    assert loop.computed_tokens == 64 + 10 and len(kept.result().rank) == 6


def test_running_out_of_memory_halves_the_batch_and_changes_no_bit(runner):
    requests = [request(10, 119, seed) for seed in range(4)]
    expected = score(runner, *requests)
    batches = watch(runner, limit=150)
    for ours, theirs in zip(score(runner, *requests), expected, strict=True):
        assert_same_bits(ours, theirs)
    assert [sum(batch) for batch in batches] == [512, 256, 128, 128, 128, 128]


def test_a_request_that_never_fits_fails_alone(runner):
    watch(runner, limit=50)
    loop = Loop(runner, 256)
    large, small = admit(loop, request(2, 400), request(5, 5))
    finish(loop)
    assert "out of memory on a sequence of 402 tokens" in str(large.exception())
    assert len(small.result().rank) == 5


def test_a_gpu_that_runs_out_of_memory_gives_back_what_torch_keeps(runner, monkeypatch):
    def launch(*_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    released = []
    runner.device, runner.launch = torch.device("cuda"), launch
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: released.append(runner.cache.size))
    loop = Loop(runner, 256)
    admit(loop, request(5, 5))
    loop.step()
    assert released == [0]


def test_an_urgent_request_takes_the_memory_of_a_paused_one(runner):
    loop, new_history = Loop(runner, 64), runner.decoder.new_history
    [paused] = admit(loop, request(100, 100, deadline=9))
    loop.step()

    def room_for_one(length):
        if length > 64 and any(job.history is not None for job in loop.jobs):
            raise MemoryError
        return new_history(length)

    runner.decoder.new_history = room_for_one
    [urgent] = admit(loop, request(90, 90))
    finish(loop)
    assert len(urgent.result().rank) == 90
    assert_same_bits(paused.result(), score(runner, request(100, 100))[0])


def test_a_nan_fails_its_own_request_and_no_other(runner):
    clean = [request(3, 60, seed) for seed in range(2)]
    poisoned = Request(np.array([1, POISON], np.uint32), ids(70), 5)
    loop = Loop(runner, 1024)
    fault, *others = admit(loop, poisoned, *clean)
    finish(loop)
    assert isinstance(fault.exception(), EngineFault) and runner.cache.size == 0
    for future, one in zip(others, clean, strict=True):
        assert_same_bits(future.result(), score(runner, one)[0])


def test_a_request_that_reads_a_corrupt_cache_is_run_again_without_it(runner):
    one = request(700, 5)
    [expected] = score(runner, one)
    score(runner, Request(one.prompt[:650], ids(3), 5))
    next(iter(runner.cache._blocks.values())).fill_(torch.nan)
    assert_same_bits(score(runner, one, cold=False)[0], expected)


def test_a_system_prompt_is_computed_once_for_tasks_that_arrive_together(runner):
    requests = [Request(np.concatenate([ids(650), ids(20, seed)]), ids(11, seed), 5) for seed in range(4)]
    loop = Loop(runner, 4096)
    futures = admit(loop, *requests)
    finish(loop)
    assert loop.computed_tokens == 640 + 4 * 40
    assert_same_bits(futures[3].result(), score(runner, requests[3])[0])


def test_a_repeated_task_reuses_its_prompt_but_recomputes_the_scored_rows(runner):
    one, loop = request(640, 300), Loop(runner, 4096)
    futures = []
    for _ in range(3):
        loop.computed_tokens = 0
        futures += admit(loop, one)
        finish(loop)
    assert loop.computed_tokens == 939 - 576
    assert_same_bits(futures[2].result(), futures[0].result())


def test_the_cache_rests_while_nothing_repeats_and_wakes_when_something_does(runner, monkeypatch):
    monkeypatch.setattr("verifier.engine.batching.prefix.PATIENCE", 1)
    score(runner, request(600, 2))
    size, turn = len(runner.cache._blocks), request(600, 2, seed=1)
    score(runner, turn, cold=False)
    assert len(runner.cache._blocks) == size
    score(runner, turn, cold=False)
    assert len(runner.cache._blocks) == 2 * size


def test_a_task_is_cut_to_save_its_last_state_only_once_conversations_are_seen(runner):
    def next_turn(one):
        return Request(np.concatenate([one.prompt, one.output, ids(20)]), ids(300), 5)

    batches, first = watch(runner), request(512, 512)
    score(runner, first)
    assert batches == [[1023]]
    score(runner, next_turn(first), cold=False)
    batches.clear()
    score(runner, next_turn(next_turn(first)), cold=False)
    assert sum(map(sum, batches)) == 1663 - 1280


def test_the_same_block_after_another_past_is_not_reused(runner):
    tail = ids(700)
    first, second = (Request(np.concatenate([ids(64, seed), tail]), ids(9), 5) for seed in range(2))
    score(runner, first)
    assert_same_bits(score(runner, second, cold=False)[0], score(runner, second)[0])


@pytest.mark.parametrize("capacity", [0, 1_000, 900_000])
def test_the_cache_stays_within_its_bound_and_keeps_the_newest(folder, capacity, monkeypatch):
    monkeypatch.setattr("verifier.engine.batching.prefix.LONG_SEQUENCE", 0)
    runner = load_runner(EngineConfig(folder, "cpu", prefix_cache_bytes=capacity))
    for seed in range(4):
        last = request(600, 50, seed)
        score(runner, last, cold=False)
        held = [*runner.cache._blocks.values(), *runner.cache._states.values()]
        assert sum(entry.nbytes for entry in held) == runner.cache.size <= capacity
    loop = Loop(runner, 4096)
    admit(loop, Request(np.concatenate([last.prompt, last.output]), ids(1), 5))
    finish(loop)
    assert loop.computed_tokens == (10 if capacity > 1_000 else 650)
