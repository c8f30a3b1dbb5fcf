"""Run the model again, and hold the Verifier's values against the new ones."""

from dataclasses import replace

from verifier.audit.evidence import Exhibit
from verifier.audit.rows import NoSource, Rows, expect, expect_equal
from verifier.errors import EngineFault, InvalidEvidence, Unavailable
from verifier.protocol.comparison import compare
from verifier.protocol.judgment import Verdict, enabled_metrics
from verifier.protocol.summary import summarize
from verifier.protocol.values import SCALE, Values, verifier_value_root

REPLAY: Rows[Exhibit] = Rows()


def _run_model(exhibit: Exhibit) -> tuple[Values, dict[str, str], str]:
    """Its values, its stack, and what was wrong with the Task. A Verifier may have to commit all the same."""
    from verifier.task.pipeline import Verifier

    tokens, sources, receipt = exhibit.tokens, exhibit.sources, exhibit.receipt
    model = replace(exhibit.model, profile=receipt.profile)
    by_hand = f"Replay where {model.name} can run, naming its folder with --model."
    with Verifier(
        model,
        model_dir=sources.model_dir,
        device=sources.device,
        weight_memory=sources.weight_memory,
        fp8_scales="power-of-two" if receipt.stack.get("fp8-scales") == "power-of-two" else "stored",
    ) as verifier:
        try:  # wrong files here are the auditor's problem, not the receipt's
            _, stack = verifier.tokenizer, verifier.scorer.info.stack
        except (InvalidEvidence, Unavailable, EngineFault) as error:
            raise NoSource(error, by_hand) from None
        try:
            prefill = verifier.prefill(tokens.prompt, tokens.generated)
        except InvalidEvidence as flaw:
            return Values.all_missing(tokens.generated, receipt.profile.required_top_k), stack, flaw.reason
        try:
            values = verifier.score(prefill)
        except EngineFault as fault:
            raise NoSource(fault, by_hand) from None
        try:
            verifier.check_output(exhibit.task.output, tokens)
        except InvalidEvidence as flaw:
            return values, stack, flaw.reason
    return values, stack, ""


def _within_bounds(exhibit: Exhibit, replayed: Values, stacks: str) -> str:
    """Judged as a Worker's values would be. The bounds on counts say nothing about a replay."""
    profile, stated = exhibit.receipt.profile, exhibit.ours
    expect_equal(
        "verifier_value_root",
        exhibit.receipt.verifier_value_root,
        verifier_value_root(exhibit.scope, stated),
    )
    expect(
        (stated.finite == replayed.finite).all(), "the Verifier has values at other positions than the replay"
    )
    summary = summarize(compare(stated, replayed, profile.metrics), profile.metrics)
    beyond: dict[Verdict, list[str]] = {verdict: [] for verdict in Verdict}
    for metric in enabled_metrics(profile.metrics):
        value = getattr(summary, metric.field)
        verdict = metric.verdict(value, profile.verification_thresholds)
        beyond[verdict].append(f"{metric.label} {value / SCALE:.4f}")
    rejected, doubtful = ", ".join(beyond[Verdict.REJECT]), ", ".join(beyond[Verdict.INCONCLUSIVE])
    expect(not rejected, f"beyond the Profile's REJECT bounds {stacks}: {rejected}")
    if doubtful:  # honest stacks do land here, so it is no proof against the Verifier
        raise NoSource(
            f"between the Profile's PASS and REJECT bounds {stacks}: {doubtful}",
            "Replay on the stack that the receipt names, where the values must match bit for bit.",
        )
    mean = summary.mean_abs_logprob_diff_fp_1e6 / SCALE
    return f"within the Profile's bounds {stacks}: mean logprob difference {mean:.4f}"


@REPLAY.add("replay", "The model gives the Verifier's values again")
def _replay(exhibit: Exhibit) -> str:
    replayed, stack, flaw = _run_model(exhibit)
    stated = exhibit.receipt.stack
    differing = ", ".join(sorted(name for name in stack | stated if stack.get(name) != stated.get(name)))
    stacks = f"on another stack (differs in {differing})" if differing else "on the same stack"
    remark = f". Through no fault of the Verifier's, {flaw}" if flaw else ""
    if verifier_value_root(exhibit.scope, replayed) == exhibit.receipt.verifier_value_root:
        return f"bit for bit {stacks}{remark}"
    expect(differing, f"not bit for bit {stacks}: the replay gives another verifier_value_root")
    return _within_bounds(exhibit, replayed, stacks) + remark
