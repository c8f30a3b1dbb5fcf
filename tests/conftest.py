import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """These mostly wait for blocks, so they begin at once, and a third worker runs beside them."""
    items.sort(
        key=lambda item: item.path.name not in ("test_soak.py", "test_whole_life.py", "test_cluster.py")
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VERIFIER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_profile(tmp_path_factory, private_cache):
    """The devnet's tiny random model, with its Profile saved in `.folder`."""
    from verifier.devnet.tiny import write_tiny_model
    from verifier.models.profiles import load_profile

    folder = tmp_path_factory.mktemp("tiny")
    write_tiny_model(folder / "model").save(folder / "profile")
    return load_profile(folder / "profile")


@pytest.fixture(scope="session")
def tiny_verifier(tiny_profile):
    from verifier import Verifier

    with Verifier(tiny_profile, device="cpu") as verifier:
        yield verifier


def pytest_addoption(parser):
    parser.addoption(
        "--only-gpu-tests-may-skip", action="store_true", help="treat any other skip as a failure"
    )


def _fail_if_skipped(node, report):
    if (
        report.skipped
        and node.config.getoption("--only-gpu-tests-may-skip")
        and not node.get_closest_marker("gpu")
    ):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped(collector, (yield))
