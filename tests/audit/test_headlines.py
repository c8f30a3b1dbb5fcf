"""The worst thing known comes first, in the text, the page, the Markdown and the JSON."""

import json
import re

import pytest

from support.audits import NOT_SERVED, PROMPT, having, noisy
from verifier.audit.evidence import Exhibit, Sources
from verifier.audit.opening import open_position
from verifier.audit.run import audit_opening
from verifier.devnet.peers import Operator
from verifier.protocol.signatures import SigningKey
from verifier.task.assessment.record import Assessment, Finding

DRAWS = Finding(
    id="seed",
    status="fail",
    message="the seed draws other tokens",
    statistic=41.5,
    bound=3,
    reject_bound=9,
    worst_positions=(2, 4, 10**9, -1),
)
CUT = Finding(id="prompt", status="review", message="the prompt differs", worst_positions=(2,))


def assessed(case, *findings, **changes):
    case.save(case.folder, case.receipt.replace(assessment=Assessment.of(findings), **changes))
    return case


def titles(case):
    return [headline.title for headline in case.audit().headlines]


@pytest.fixture(scope="module")
def forged(bench):
    return assessed(bench.case(), CUT, DRAWS)


@pytest.fixture(scope="module")
def uncompared(bench):
    return bench.case(operator=Operator(), compared=False)


def test_headlines_go_from_the_gravest_down(bench, forged):
    assert titles(bench.case()) == ["PASS"]
    assert titles(forged) == ["Rejected by the assessment", "PASS"]
    assert titles(assessed(bench.case(), CUT)) == ["Needs review", "PASS"]
    assert titles(assessed(bench.case(), DRAWS, salt=b"s" * 32)) == [
        "Audit failed",
        "Rejected by the assessment",
    ]
    far_off = bench.case(ours=lambda worker: noisy(worker, 30_000_000))
    assert titles(assessed(far_off, DRAWS)) == ["REJECT", "Rejected by the assessment"]
    assert titles(bench.case("")) == ["Nothing was compared"]


def test_a_forged_task_that_passed_leads_with_the_finding_and_its_figure(forged, command, tmp_path):
    ran = command("audit", forged.folder, "--task", forged.task_dir, "--out", tmp_path / "d.md")
    assert ran.code == 0  # the receipt holds
    assert ran.out.startswith("Rejected by the assessment.")
    figure = "seed: the seed draws other tokens (measured 41.5; passes up to 3; fails above 9; "
    figure += "worst positions 2, 4"
    assert figure in ran.out.partition("\n\n")[0]
    assert re.search(r"## Verdict\s+\*\*Rejected by the assessment", (tmp_path / "d.md").read_text())
    assert json.loads((tmp_path / "d.json").read_text())["headlines"][0]["tone"] == "bad"


@pytest.mark.parametrize("pruned", [False, True])
def test_the_page_marks_each_findings_tokens(forged, command, tmp_path, pruned):
    forged.save(tmp_path, forged.receipt.replace(assessment=Assessment.of([CUT, DRAWS])))
    if pruned:
        (tmp_path / "values.safetensors").unlink()
    command("audit", tmp_path, "--task", forged.task_dir, "--show-text", "--out", tmp_path / "d.html")
    page = (tmp_path / "d.html").read_text()
    assert re.search(r'class="card bad">.*?class="verdict">Rejected by the assessment', page, re.DOTALL)
    marked = re.findall(r'marked (\w+)" title="(\d+): [^"]*found by (\w+)">([^<]*)', page)
    assert marked == [
        ("review", "2", "prompt", PROMPT[2]),
        ("fail", "2", "seed", "p"),
        ("fail", "4", "seed", "i"),
    ]


def test_marks_give_no_token_away_without_show_text(forged, command, tmp_path):
    command("audit", forged.folder, "--task", forged.task_dir, "--out", tmp_path / "d.html")
    page = (tmp_path / "d.html").read_text()
    assert re.findall(r'found by seed">([^<]*)', page) == ["", ""]
    assert '<code class="marked' not in page


def test_a_last_resort_holds_and_says_that_nothing_was_compared(uncompared, command, tmp_path):
    dossier = uncompared.audit(strict=True)
    assert (dossier.ok, dossier.verdict, dossier.uncompared) == (True, "REJECT", NOT_SERVED)
    assert titles(uncompared) == ["Nothing was compared"]
    assert "worker_values" in having(dossier, "SKIPPED")
    assert not any("Both sides" in statement for statement in dossier.proves)
    assert command("audit", uncompared.folder, "--out", tmp_path / "d.html").out.startswith(
        "Nothing was compared"
    )
    assert NOT_SERVED in command("trace", uncompared.folder, "--no-text").out
    assert command("audit", uncompared.folder, "--open", 1, "--json").code == 0
    opened = audit_opening(open_position(Exhibit.read(uncompared.folder), 1), Sources())
    assert {"opening_verifier", "opening_metric"} <= set(having(opened, "PASS"))


def test_uncompared_cannot_be_added_or_taken_away(signed, uncompared, tmp_path):
    added = signed.audit(signed.save(tmp_path, signed.receipt.replace(uncompared="so I say")))
    assert {"metric_root", "summary", "verdict"} <= set(having(added, "FAIL"))
    removed = uncompared.audit(uncompared.save(tmp_path, uncompared.receipt.replace(uncompared=None)))
    assert ("worker_values" in having(removed, "FAIL"), bool(removed.uncompared)) == (True, True)


def test_a_commit_under_the_key_before_a_rotation_holds(signed, tmp_path):
    old, signatures = SigningKey(), signed.receipt.signatures
    rotated = signatures.replace(commit=signatures.commit.signed_with(old))
    for key, failed in ((old.public_key, set()), (None, {"commit_signature"})):
        receipt = signed.receipt.replace(signatures=rotated.replace(commit_public_key=key))
        assert set(having(signed.audit(signed.save(tmp_path, receipt)), "FAIL")) == failed
