"""What this machine's node kept of a Task, found by the start of its id."""

from dataclasses import dataclass
from pathlib import Path

from verifier.errors import BadInput


@dataclass(frozen=True)
class OwnResult:
    task_id: bytes
    receipt: Path | None = None
    task: Path | None = None

    def require_receipt(self) -> Path:
        if not self.receipt:
            raise BadInput(
                f"this needs a receipt, and the node has none for Task {self.task_id.hex()[:12]}; "
                "name a receipt's folder"
            )
        return self.receipt


def find_own(prefix: str, state_dir: Path | None) -> OwnResult:
    """A whole id needs no node: it may be anyone's Task."""
    try:
        if not state_dir:
            raise BadInput(
                f"{prefix} is neither a path nor a whole Task id of 64 hex digits; "
                "to look it up among a node's duties, name its settings with --config"
            )
        from verifier.node.journal.record import DutyRecord, Step
        from verifier.node.journal.views import duty_status

        duty = duty_status(state_dir, prefix)
    except BadInput:
        if len(prefix) < 64:
            raise
        return OwnResult(bytes.fromhex(prefix))
    task = DutyRecord(duty["task_id"], duty["verify_round"], Step(duty["step"])).task_folder(state_dir)
    receipt = Path(duty["receipt"]) if duty["receipt"] else None
    return OwnResult(bytes.fromhex(duty["task_id"]), receipt, task if (task / "task.json").exists() else None)
