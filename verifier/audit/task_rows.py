"""The rows that need the Task folder: the Worker's objects against the receipt's facts."""

from verifier.audit.evidence import Exhibit
from verifier.audit.rows import NoSource, Rows, expect_equal
from verifier.protocol.comparison import require_same_tokens
from verifier.task.checks import check_infer_receipt, check_input, check_output, open_values

FROM_TASK: Rows[Exhibit] = Rows()


@FROM_TASK.add("task_facts", "The Task folder is this receipt's Task")
def _facts(exhibit: Exhibit) -> None:
    stated = exhibit.receipt.task
    # Both rounds verify the same objects.
    found = exhibit.task.facts.replace(verify_round=stated.verify_round)
    expect_equal("task", stated, found, "the Task folder has")


@FROM_TASK.add("task_infer_receipt", "The Worker's receipt is the accepted one")
def _infer_receipt(exhibit: Exhibit) -> str:
    task = exhibit.task
    if not task.output.receipt:
        raise NoSource("the Task folder has no Worker's receipt", "Audit with --chain, which has its fields.")
    check_infer_receipt(exhibit.receipt.task, task.output.receipt, task.worker_public_key)
    return "signed by the key in the Task folder" if task.worker_public_key else "its signature is unchecked"


@FROM_TASK.add("task_input", "The input hashes to the Task's input hash")
def _input(exhibit: Exhibit) -> None:
    if exhibit.task.input is None:
        raise NoSource("the Task folder has no input", "Compare the input's SHA-256 with task.input_hash.")
    check_input(exhibit.receipt.task, exhibit.task.input)


@FROM_TASK.add("task_output", "The output's chunks give the committed output hash")
def _output(exhibit: Exhibit) -> None:
    check_output(exhibit.receipt.task, exhibit.task.output)


@FROM_TASK.add(
    "task_tokens", "The token ids open the Worker's token commitment, and match any values at hand"
)
def _tokens(exhibit: Exhibit) -> str:
    tokens = exhibit.tokens
    if exhibit.stored is not None:
        require_same_tokens(exhibit.ours, tokens.generated)
    return f"{len(tokens.prompt):,} prompt tokens; finish reason {tokens.finish_reason.name}"


@FROM_TASK.add("task_values", "The Worker's value bundle opens its value commitment")
def _values(exhibit: Exhibit) -> None:
    open_values(exhibit.receipt.task, exhibit.receipt.profile, exhibit.task.values, exhibit.tokens)
