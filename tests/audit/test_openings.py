import json

import pytest

from support.audits import altered, having, scalars
from support.values import random_values
from verifier.audit.evidence import Exhibit, Sources
from verifier.audit.opening import open_position
from verifier.audit.run import audit, audit_opening

ROWS = {"opening_verifier", "opening_worker", "opening_metric"}


def test_every_position_opens_whatever_its_state(bench):
    case = bench.case(blank=0.3, ours=lambda theirs: random_values(99, theirs.token_ids, 8, blank=0.3))
    assert len(set(zip(case.ours.finite, case.worker.finite, strict=True))) == 4
    exhibit = Exhibit.read(case.folder)
    for position in range(len(case.ours)):
        assert set(having(audit_opening(open_position(exhibit, position), Sources()), "PASS")) >= ROWS


def test_an_exported_opening_is_private_and_checked_alone(signed, tmp_path, command):
    file = tmp_path / "opening.json"
    assert command("audit", signed.folder, "--open", 3, "--out", file).code == 0
    assert file.stat().st_mode & 0o777 == 0o600
    assert json.loads(file.read_text())["worker"]["token_id"] == signed.worker.token_ids[3]
    ran = command("audit", file, "--json", "--out", tmp_path / "dossier.html")
    passed = {check["id"] for check in json.loads(ran.out)["checks"] if check["status"] == "PASS"}
    assert ran.code == 0
    assert passed >= ROWS | {"commit_hash", "reveal_signature"}


def test_changing_any_part_of_an_opening_fails(signed, tmp_path):
    position = int(signed.ours.finite.argmax())
    opening = open_position(Exhibit.read(signed.folder), position).model_dump(mode="json")
    file = tmp_path / "opening.json"
    for path in scalars(opening):
        if path[0] not in ("format", "version", "receipt"):
            file.write_text(json.dumps(altered(opening, path)))
            row = "opening_" + path[0].removesuffix("_path").replace("position", "verifier")
            assert row in having(audit(file), "FAIL"), path
    for change in ({"metric_path": []}, {"position": 10**6}, {"worker": opening["worker"] | {"top": []}}):
        file.write_text(json.dumps(opening | change))
        assert "opening_metric" in having(audit(file), "FAIL")


@pytest.mark.parametrize("position", [-1, 17])
def test_a_position_outside_the_output_is_refused(signed, command, position):
    ran = command("audit", signed.folder, "--open", position, "--json")
    assert (ran.code, "has 17 tokens" in ran.err) == (2, True)


def test_no_opening_is_exported_from_values_that_miss_their_root(signed, tmp_path, command):
    folder = signed.save(tmp_path, signed.receipt.replace(metric_root=bytes(32)))
    assert command("audit", folder, "--open", 0, "--out", tmp_path / "opening.json").code == 1
    assert not (tmp_path / "opening.json").exists()
