import pytest

from support.audits import having, make_receipt, noisy
from support.tasks import made_up_task
from verifier.audit.evidence import Exhibit, Sources
from verifier.audit.run import audit, audit_receipt
from verifier.protocol.values import Values
from verifier.task.checks import open_task
from verifier.task.folder import write_task
from verifier.task.pipeline import Verifier
from verifier.task.receipt import write_receipt


@pytest.fixture(scope="module")
def replay(bench):
    """Audit a Verifier whose values are the model's, give or take `noise`."""
    case = bench.case()
    with Verifier(bench.model, device="cpu") as verifier:
        verified = verifier.verify(case.task)

    def run(noise, stack=None, pruned=False, model_dir=None):
        ours, stack = noisy(verified.values, noise), verified.receipt.stack | (stack or {})
        receipt = make_receipt(bench.model, case.task.facts, ours, case.worker, stack=stack)
        sources = Sources(case.task_dir, model_dir=model_dir, device="cpu")
        dossier = audit_receipt(
            Exhibit(receipt, None if pruned else (ours, case.worker), sources), replay=True
        )
        assert set(having(dossier, "FAIL")) <= {"replay"}
        return next(check for check in dossier.checks if check.id == "replay")

    return run


@pytest.mark.parametrize(
    ("noise", "stack", "status", "detail"),
    [
        (0, None, "PASS", "bit for bit on the same stack"),
        (2, None, "FAIL", "not bit for bit on the same stack"),
        (20_000, {"torch": "1"}, "PASS", "within the Profile's bounds on another stack (differs in torch)"),
        (1_000_000, {"torch": "1"}, "UNAVAILABLE", "between the Profile's PASS and REJECT bounds"),
        (20_000_000, {"torch": "1"}, "FAIL", "beyond the Profile's REJECT bounds"),
    ],
)
def test_a_replay_says_how_closely_it_matched(replay, noise, stack, status, detail):
    check = replay(noise, stack)
    assert check.status == status
    assert check.detail.startswith(detail)


def test_a_pruned_receipt_replays_against_its_root(replay):
    assert replay(0, pruned=True).status == "PASS"


def test_the_auditors_wrong_model_is_not_the_receipts_failure(replay, tmp_path):
    assert replay(0, model_dir=tmp_path).status == "UNAVAILABLE"


def test_a_replay_asks_for_the_task(signed, command):
    ran = command("audit", signed.folder, "--replay")
    assert (ran.code, "--task" in ran.err) == (2, True)


@pytest.mark.parametrize("flaw", ["is not the decode", "are not below"])
def test_a_verifier_that_had_to_commit_to_a_flawed_task_replays(bench, tiny_verifier, tmp_path, flaw):
    changes = {"output": b"other text"} if "decode" in flaw else {"prompt_ids": [2**31]}
    task = made_up_task(tiny_verifier, **changes)
    tokens, worker = open_task(task, bench.model.profile)
    ours = Values.all_missing(tokens.generated, worker.top_k)
    if "decode" in flaw:
        ours = tiny_verifier.score(tiny_verifier.prefill(tokens.prompt, tokens.generated))
    else:
        worker = None
    receipt = make_receipt(bench.model, task.facts, ours, worker, stack=tiny_verifier.scorer.info.stack)
    write_task(tmp_path / "task", task, bench.model)
    write_receipt(tmp_path / "receipt", receipt, ours, worker)
    dossier = audit(tmp_path / "receipt", Sources(tmp_path / "task", device="cpu"), replay=True, strict=True)
    assert dossier.ok
    assert flaw in having(dossier, "PASS")["replay"].detail


def test_a_receipt_replays_bit_for_bit_whatever_memory_the_weights_had(bench, command, tmp_path):
    task = bench.case().task_dir
    assert command("run-task", task, "--weight-memory", "much").code == 2
    assert (
        command("run-task", task, "--receipt", tmp_path, "--device", "cpu", "--weight-memory", "1GB").code
        == 0
    )
    replay = "audit", tmp_path, "--task", task, "--replay", "--device", "cpu", "--weight-memory"
    assert "bit for bit on the same stack" in command(*replay, "64MiB").out
    assert command(*replay, "much").code == 2
