"""A new operator gets from a Profile to a calibrated one with no inference server."""

import json

import pytest

from support.tasks import run_verifier
from verifier.errors import BadInput
from verifier.task.transcripts.calibration import calibrate


@pytest.fixture(scope="module")
def lines(tiny_profile, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcripts")
    prompts = "".join(f"prompt {number}\r\n\r\n" for number in range(12))
    (folder / "prompts").write_bytes(prompts.encode("utf-8-sig"))
    files = "--profile", tiny_profile.folder, "--prompts", folder / "prompts", "--out", folder / "out"
    done = run_verifier("devnet", "transcripts", *files, "--max-tokens", 20, "--device", "cpu", "--json")
    assert json.loads(done.stdout)["transcripts"] == 12
    assert (folder / "out").stat().st_mode & 0o777 == 0o600
    assert run_verifier("devnet", "transcripts", *files).returncode == 2
    return list(map(json.loads, (folder / "out").read_text().splitlines()))


def test_generated_transcripts_calibrate_a_profile_that_approves_them(tiny_verifier, lines):
    honest = calibrate(lines, tiny_verifier).report()["classes"]["honest"]
    assert (honest["PASS"]["rate"], honest["rejected"]["count"]) == (1, 0)
    assert honest["approved"]["rate"] > 0.8


def test_calibration_says_when_every_line_is_of_another_class(tiny_verifier, lines):
    with pytest.raises(BadInput, match="all 12 name another, such as 'other-model'"):
        calibrate([line | {"class": "other-model"} for line in lines], tiny_verifier)
