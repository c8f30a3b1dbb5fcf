"""Whole Tasks, from a Worker that really decodes step by step to the receipt."""

import json
from concurrent.futures import Future

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.tasks import made_up_task, run_verifier
from support.values import random_values
from verifier import Verifier
from verifier.devnet.commit import commit_task
from verifier.devnet.kinds import WorkerKind
from verifier.devnet.worker import GeneratingWorker
from verifier.errors import EngineFault, InvalidEvidence
from verifier.task.claims import claimed_values
from verifier.task.folder import write_task
from verifier.task.receipt import read_receipt, read_values


@pytest.fixture(scope="module")
def generate(tiny_verifier):
    worker = GeneratingWorker(tiny_verifier.tokenizer, 8, "cpu")
    return lambda kind, prompt="Hello": worker.generate(prompt, kind, max_tokens=24, temperature=0.7, seed=1)


@pytest.fixture(scope="module")
def honest(tiny_profile, generate):
    return commit_task(generate(WorkerKind.HONEST), tiny_profile.profile)


@pytest.mark.parametrize(
    ("kind", "passes"),
    [
        ("honest", True),
        ("quantised", False),
        ("other-model", False),
        ("altered-prompt", True),
        ("forged-tokens", True),
    ],
)
def test_the_protocol_sees_wrong_logprobs_and_nothing_else(tiny_verifier, generate, kind, passes):
    receipt = tiny_verifier.verify(
        commit_task(generate(WorkerKind(kind)), tiny_verifier.model.profile)
    ).receipt
    assert (receipt.verdict == "PASS") == passes
    assert (receipt.summary.mean_abs_logprob_diff_fp_1e6 < 100) == passes


def test_honest_claims_shifted_by_one_are_rejected(tiny_verifier, generate):
    generation = generate(WorkerKind.HONEST)
    values = generation.values.rows(np.roll(np.arange(len(generation.values)), 1))
    values.token_ids[:] = generation.generated_ids
    task = made_up_task(
        tiny_verifier, prompt_ids=generation.prompt_ids, generated_ids=values.token_ids, values=values
    )
    assert tiny_verifier.verify(task).receipt.verdict == "REJECT"


def test_our_values_do_not_depend_on_the_workers(tiny_verifier):
    tokens = list(range(40, 60))
    hostile, plain = (
        tiny_verifier.verify(
            made_up_task(tiny_verifier, generated_ids=tokens, values=random_values(1, tokens, 8, **style))
        )
        for style in ({"hostile": True, "blank": 0.3, "vocab_size": 1000}, {})
    )
    assert hostile.receipt.verdict == "REJECT"
    assert all(
        np.array_equal(array, plain.values.arrays()[name]) for name, array in hostile.values.arrays().items()
    )


@pytest.mark.parametrize(
    ("prompt", "generated", "finite", "missing"),
    [
        ([5], [40], 1, 0),
        ([5], [], 0, 0),
        ([], [], 0, 0),
        ([], [40, 41, 42], 2, 1),  # nothing predicts the first token
        ([5], [257], 1, 0),  # an EOS alone
        ([5], [40, 258], 2, 0),  # the second EOS id
        ([5], [257, 40, 257], 3, 0),
        ([5], [40, 300, 41], 3, 0),  # in the head's padding
        ([5], [127], 1, 0),  # the output ends inside a character
        ([256, 256, 5], [40], 1, 0),
        ([5] * 2047, [40], 1, 0),  # exactly the context
    ],
)
def test_edge_of_a_task_gives_a_result_that_never_passes_by_default(
    tiny_verifier, prompt, generated, finite, missing
):
    receipt = tiny_verifier.verify(
        made_up_task(tiny_verifier, prompt_ids=prompt, generated_ids=generated)
    ).receipt
    assert (receipt.summary.finite_count, receipt.summary.missing_compared_count) == (finite, missing)
    assert receipt.verdict == "REJECT"


def test_output_that_ends_inside_a_character_is_the_decode(tiny_verifier):
    first_byte = tiny_verifier.tokenizer.backend.encode("é").ids[0]
    task = made_up_task(tiny_verifier, generated_ids=[first_byte], output=b"\xc3")
    assert tiny_verifier.verify(task).receipt.summary.finite_count == 1


def test_a_bad_task_stops_no_other_and_order_is_kept(tiny_verifier, honest):
    bad = made_up_task(tiny_verifier, output=b"no")
    first, refused, last = tiny_verifier.verify_many([honest, bad, honest])
    assert isinstance(refused, InvalidEvidence)
    assert first.receipt.verifier_value_root == last.receipt.verifier_value_root
    assert first.receipt.salt != last.receipt.salt


def test_an_engine_fault_is_never_a_vote(tiny_verifier, honest):
    class Faulty:
        info = tiny_verifier.scorer.info

        def submit(self, request):
            future = Future()
            future.set_exception(EngineFault("NaN"))
            return future

    with pytest.raises(EngineFault):
        Verifier(tiny_verifier.model, engine=lambda config: Faulty()).verify(honest)


def test_the_emitted_token_wins_ties_in_a_workers_list():
    top_ids, top = np.array([[3, 4, 5]] * 3), np.array([[-1.0, -1.0, -2.0]] * 3)
    values = claimed_values(np.array([4, 9, 9]), np.array([-1.0, -2.0, -3.0]), top_ids, top, 3)
    assert values.top_ids.tolist() == [[4, 3, 5], [3, 4, 9], [3, 4, 5]]
    assert values.rank.tolist() == [1, 3, 0]


def test_run_task_writes_the_receipt_that_it_prints(tiny_verifier, honest, tmp_path):
    write_task(tmp_path / "task", honest, tiny_verifier.model)
    done = run_verifier(
        "run-task", tmp_path / "task", "--receipt", tmp_path / "out", "--device", "cpu", "--json"
    )
    assert (done.returncode, "placeholder" in done.stderr) == (0, True)
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/receipt.json").read_text())
    in_process = tiny_verifier.verify(honest)
    assert read_receipt(tmp_path / "out").verifier_value_root == in_process.receipt.verifier_value_root
    assert np.array_equal(read_values(tmp_path / "out")[1].top_ids, in_process.worker_values.top_ids)
    arrays = load_file(tmp_path / "out/values.safetensors")
    assert arrays["top_logprob_fp"].shape == (*arrays["logprob_fp"].shape, 8)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o600}


def test_run_task_reports_each_folder_and_keeps_other_receipts(tiny_verifier, honest, tmp_path):
    write_task(tmp_path / "good", honest, tiny_verifier.model)
    write_task(tmp_path / "bad", made_up_task(tiny_verifier, output=b"no"), tiny_verifier.model)
    done = run_verifier("run-task", "bad", "good", "--receipt", "out", "--json", cwd=tmp_path)
    refused, passed = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, refused["check"], passed["verdict"]) == (1, "output-decode", "PASS")

    taken = tmp_path / "out" / passed["task_id"]
    write_task(tmp_path / "other", made_up_task(tiny_verifier), tiny_verifier.model)
    done = run_verifier("run-task", tmp_path / "other", "--receipt", taken)
    assert (done.returncode, read_receipt(taken).task_id.hex()) == (2, passed["task_id"])


def test_run_task_on_something_else_exits_2(tmp_path):
    done = run_verifier("run-task", tmp_path, "--json")
    assert (done.returncode, "not a Task folder" in json.loads(done.stdout)["error"]) == (2, True)
