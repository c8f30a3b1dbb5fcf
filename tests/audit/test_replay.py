import pytest

from support.audits import having, make_receipt, noisy
from verifier.audit.evidence import Evidence, Sources
from verifier.audit.run import audit_receipt
from verifier.task.pipeline import Verifier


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
            Evidence(receipt, None if pruned else (ours, case.worker), sources), replay=True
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
