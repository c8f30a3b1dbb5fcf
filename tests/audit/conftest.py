import sys
from types import SimpleNamespace

import pytest

from support.audits import Bench
from verifier.cli.app import main
from verifier.devnet.peers import Operator


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("audit"))


@pytest.fixture(scope="session")
def signed(bench):
    return bench.case(operator=Operator(), blank=0.2)


@pytest.fixture
def command(monkeypatch, capsys):
    """The command line, in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["verifier", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code or 0, out=out, err=err)

    return run
