import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from support.tasks import run_verifier
from verifier.errors import BadInput
from verifier.models.profiles import load_profile
from verifier.task.assessment.bounds import load_bounds
from verifier.task.transcripts.calibration import calibrate, share
from verifier.task.transcripts.fitting import upper_bound


@pytest.mark.parametrize("rate", [0.01, 0.001])
def test_a_bound_fitted_to_few_prompts_keeps_its_rate_on_new_ones(rate):
    random = np.random.default_rng(0)
    fresh = np.sort(random.gamma(20, 1, 1_000_000))
    bounds = [upper_bound(random.gamma(20, 1, 30), 15, rate) for _ in range(500)]
    assert rate / 10 < 1 - np.searchsorted(fresh, bounds).mean() / len(fresh) < 2 * rate


def test_intervals_are_wilsons():
    assert share(0, 10)["interval"] == [0, pytest.approx(0.2775, abs=1e-4)]
    assert share(5, 10)["interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)


def test_cheats_are_measured_and_not_fitted(tiny, labelled):
    both, honest = (calibrate(lines, tiny.verifier) for lines in (labelled, labelled[:10]))
    assert (both.bounds, both.model.profile) == (honest.bounds, honest.model.profile)
    classes = both.report()["classes"]
    assert (classes["honest"]["rejected"]["rate"], classes["honest"]["PASS"]["rate"]) == (0, 1)
    assert classes["quantised/<int4>"]["rejected"]["rate"] == 1


def test_a_transcript_is_judged_by_bounds_that_never_saw_its_prompt(tiny, labelled):
    mislabelled = labelled[-1] | {"class": "honest"}
    fitted = calibrate([*labelled[:10], mislabelled], tiny.verifier)
    held_out = fitted.held_out[-1].assessment.finding("model")
    assert held_out.status == "fail" and held_out.statistic < fitted.bounds.model.review


def test_a_registered_profile_can_keep_its_thresholds(tiny, labelled):
    fitted = calibrate(labelled, tiny.verifier, keep_thresholds=True)
    assert fitted.model.profile == tiny.verifier.model.profile and fitted.bounds.fit


@pytest.mark.parametrize(
    ("count", "extra", "rate", "cause"),
    [(3, [], 0.001, "7 prompts or more"), (10, [7], 0.001, "line 11"), (10, [], 0.5, "rate is 0.5")],
)
def test_what_cannot_be_fitted_is_refused(tiny, labelled, count, extra, rate, cause):
    with pytest.raises(BadInput, match=cause):
        calibrate(labelled[:count] + extra, tiny.verifier, rate=rate)


def test_bounds_of_another_model_are_refused(calibrated, tmp_path):
    load_profile("smollm2-135m").save(tmp_path)
    shutil.copy(calibrated.model.folder / "assessment.json", tmp_path)
    with pytest.raises(BadInput, match="other weights"):
        load_bounds(load_profile(tmp_path))


def test_the_command_writes_a_new_profile_and_never_replaces_one(tiny, labelled, tmp_path):
    file, out = tmp_path / "file", tmp_path / "out"
    file.write_text("\n".join(map(json.dumps, labelled)))
    command = "profile", "calibrate", file, "--profile", tiny.profile, "--out", out, "--json"
    report = json.loads(run_verifier(*command).stdout)
    assert report["earlier"]["thresholds"] == tiny.verifier.model.profile.verification_thresholds.model_dump()
    assert report["thresholds"] == load_profile(out).profile.verification_thresholds.model_dump()
    assert load_bounds(load_profile(out)).fit.prompts == 10 - sum(
        len(x["logprobs"]) < 16 for x in labelled[:10]
    )
    assert "quantised/<int4>" in "".join(ElementTree.parse(out / "calibration.svg").getroot().itertext())
    written = {path: path.read_bytes() for path in out.iterdir()}
    assert run_verifier(*command).returncode == 2
    assert written == {path: path.read_bytes() for path in out.iterdir()}
