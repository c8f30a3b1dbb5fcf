"""Moving a node with an export, also when either half is killed."""

import os

import pytest

from support.node import LONG, in_a_loop, rig
from verifier.devnet.chain.state import Conduct
from verifier.errors import BadInput
from verifier.node.journal import transfer
from verifier.node.journal.database import require_owner
from verifier.node.journal.record import DutyRecord, Step
from verifier.node.journal.store import Journal
from verifier.node.journal.transfer import export_journal, import_journal

OWNER, SALT = ("test-1", "operator"), b"a salt that must stay a secret.."


@pytest.fixture(autouse=True)
def quick_password(monkeypatch):
    monkeypatch.setattr(transfer, "_key", lambda password, salt: (password.encode() + salt * 2)[:32])


@pytest.fixture
def source(tmp_path):
    with Journal(tmp_path / "source") as journal:
        journal.put(DutyRecord("ab" * 32, 1, Step.SCORED, salt=SALT), 10)
    (tmp_path / "source/receipts").mkdir()
    (tmp_path / "source/receipts/receipt.json").write_text("{}")
    return tmp_path / "source"


def killed(at, action):
    """Run `action` in a child that dies, with no cleanup, when it calls the function that `at` names."""
    if not (child := os.fork()):
        try:
            setattr(*at, lambda *_, **__: os._exit(9))
            action()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


def is_live(state_dir):
    with Journal(state_dir) as journal:
        return "retired" not in journal.meta()


def files_with_the_salt(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and SALT in path.read_bytes()]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", [(transfer.tarfile.TarFile, "close"), (Journal, "set_meta")])
def test_a_killed_export_leaves_the_source_live_and_no_file_to_import(source, tmp_path, moment):
    export = tmp_path / "export"
    killed(moment, lambda: export_journal(source, export, "secret"))
    assert is_live(source) and not export.exists()
    assert files_with_the_salt(source) == ["journal.sqlite"]
    with pytest.raises(BadInput, match=r"cut short|not a journal export"):
        import_journal(tmp_path / ".export.partial", tmp_path / "moved", "secret", *OWNER)
    assert export_journal(source, export, "secret") == 1
    assert [path.name for path in tmp_path.glob("*export*")] == ["export"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_export_killed_in_its_last_instant_says_how_to_go_on(source, tmp_path):
    export = tmp_path / "export"
    killed((transfer.Path, "rename"), lambda: export_journal(source, export, "secret"))
    with Journal(source) as journal, pytest.raises(BadInput, match="export it again"):
        require_owner(journal.meta(), *OWNER)
    export_journal(source, export, "secret")
    assert import_journal(export, tmp_path / "moved", "secret", *OWNER) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", [(transfer.tarfile.TarFile, "extractall"), (transfer, "write_file")])
def test_a_killed_import_leaves_no_decrypted_copy_and_can_be_run_again(source, tmp_path, moment):
    export_journal(source, export := tmp_path / "export", "secret")
    killed(moment, lambda: import_journal(export, tmp_path / "moved", "secret", *OWNER))
    assert files_with_the_salt(tmp_path / "moved") == []
    assert import_journal(export, tmp_path / "moved", "secret", *OWNER) == 1
    assert (tmp_path / "moved/receipts/receipt.json").exists()


def test_the_empty_journal_of_a_failed_start_does_not_block_an_import(source, tmp_path):
    export_journal(source, export := tmp_path / "export", "secret")
    with Journal(tmp_path / "moved") as journal:
        journal.set_meta(chain_id="test-1")
    assert import_journal(export, tmp_path / "moved", "secret", *OWNER) == 1
    assert is_live(tmp_path / "moved")
    with pytest.raises(BadInput, match="already holds"):
        import_journal(export, tmp_path / "moved", "secret", *OWNER)


def test_a_wrong_password_a_cut_file_and_another_operators_export_leave_nothing(source, tmp_path):
    with Journal(source) as journal:
        journal.set_meta(operator=OWNER[1])
    export_journal(source, export := tmp_path / "export", "secret")
    assert SALT not in export.read_bytes()
    (tmp_path / "cut").write_bytes(export.read_bytes()[:-21])
    for file, password, operator, cause in (
        (export, "wrong", OWNER[1], "password is wrong"),
        (tmp_path / "cut", "secret", OWNER[1], "cut short"),
        (export, "secret", "another", "is for operator"),
    ):
        with pytest.raises(BadInput, match=cause):
            import_journal(file, tmp_path / "moved", password, OWNER[0], operator)
        assert [path.name for path in (tmp_path / "moved").iterdir()] == ["lock"]


@in_a_loop
async def test_a_node_moved_between_commit_and_reveal_reveals_and_its_source_is_retired(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        done, task_id = r.assign(), r.assign(delay=400)
        await r.finished(done)
        await r.reached(task_id, "committed")
        source, export = r.settings.state_dir, tmp_path / "export"
        with pytest.raises(BadInput, match="another process"):
            export_journal(source, export, "secret")
        await r.stop()
        assert export_journal(source, export, "secret") == 1
        with pytest.raises(BadInput, match="was exported"):
            await r.start()

        import_journal(export, tmp_path / "moved", "secret", r.net.chain_id, r.address)
        r.settings = r.settings.model_copy(update={"state_dir": tmp_path / "moved"})
        r.net.step(400)
        await r.start()
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED
        assert r.status(done)["receipt"]
