import pytest

from support.assessment import TinyModel
from verifier.devnet.kinds import WorkerKind
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.calibration import calibrate


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    model = TinyModel(tmp_path_factory.mktemp("tiny"))
    with model.verifier:
        yield model


@pytest.fixture(scope="session")
def labelled(tiny):
    honest = [tiny.transcript(f"prompt {n}", temperature=n % 2, seed=n) for n in range(10)]
    cheats = [tiny.transcript(f"prompt {n}", WorkerKind.QUANTISED) for n in range(3)]
    return honest + [line | {"class": "quantised", "variant": "<int4>"} for line in cheats]


@pytest.fixture(scope="session")
def calibrated(tiny, labelled, tmp_path_factory):
    """The tiny model, with bounds beside its Profile."""
    folder = tmp_path_factory.mktemp("calibrated")
    calibrate(labelled, tiny.verifier).save(folder)
    with Verifier(folder, device="cpu") as verifier:
        yield verifier
