"""Settings, the journal's guards, and moving a node."""

import sqlite3
from contextlib import closing
from itertools import product

import pytest

from support.node import in_a_loop, rig
from verifier.devnet.chain.state import Conduct
from verifier.devnet.net import Devnet
from verifier.errors import BadInput
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.journal.transfer import export_journal, import_journal
from verifier.node.journal.views import duty_status
from verifier.node.policy import Action, Peers, Situation, decide, decision_height, rescue_height
from verifier.node.settings import load_settings
from verifier.protocol.addresses import address_text

OPERATOR = address_text(b"o" * 20)
CONFIG = f"""operator = "{OPERATOR}"
[chain]
id = "test-1"
endpoints = ["http://127.0.0.1:1317"]
[[profiles]]
model_id = "{"ab" * 32}"
manifest = "profile"
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "verifier.toml").write_text(CONFIG)
    return tmp_path / "verifier.toml"


def test_defaults_are_safe_and_paths_count_from_the_file(config):
    settings = load_settings(config)
    assert (settings.duties.max_at_risk, settings.duties.raise_for_round_two) == (2, False)
    assert (settings.metrics.host, settings.builders.allow_plaintext) == ("127.0.0.1", False)
    paths = settings.state_dir, settings.key.keystore, settings.profiles[0].manifest
    assert {path.parent for path in paths} == {config.parent}


def test_flags_win_over_variables_and_variables_over_the_file(config, monkeypatch):
    monkeypatch.setenv("VERIFIER_CHAIN__ID", "other-1")
    monkeypatch.setenv("VERIFIER_KEY_PASSWORD", "not a setting")
    monkeypatch.setenv("VERIFIER_DUTIES__MAX_AT_RISK", "5")
    monkeypatch.setenv("VERIFIER_METRICS__PORT", "1")
    settings = load_settings(config, duties={"max_at_risk": None}, metrics={"port": 2})
    assert (settings.chain.id, settings.duties.max_at_risk, settings.metrics.port) == ("other-1", 5, 2)
    assert settings.chain.endpoints == ["http://127.0.0.1:1317"]


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(config):
    clean = load_settings(config)
    text = (
        CONFIG.replace("[chain]\nid", "\n[Chain]\nID")
        .replace("abab", "ABAB")
        .replace(OPERATOR, OPERATOR.upper())
    )
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_settings(config) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (CONFIG.replace("endpoints", "endpoint").encode(), "chain.endpoint"),
        (CONFIG.replace(OPERATOR, OPERATOR[:-1]).encode(), "Bech32"),
        (CONFIG.replace('"profile"', r'"a\u0000b"').encode(), "null character"),
        (CONFIG.replace("[chain]", "[chain]\ngas_price = inf").encode(), "finite"),
        (b"operator = ", "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(config, content, cause):
    config.write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load_settings(config)


def test_one_process_at_a_time_and_no_newer_journal(tmp_path):
    with Journal(tmp_path), pytest.raises(BadInput, match="another process"):
        Journal(tmp_path)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(BadInput, match="version 99"):
        Journal(tmp_path)


def test_a_short_prefix_finds_its_duty_and_an_ambiguous_one_says_so(tmp_path):
    with Journal(tmp_path) as journal:
        for task_id in ("ab" * 32, "ac" * 32):
            journal.add(DutyRecord(task_id, 1, "raised", assignment_deadline=30), height=10)
        assert duty_status(tmp_path, "AB")["next_deadline"]["blocks_left"] == 20
        assert duty_status(tmp_path)["task_id"] == "ac" * 32
    for prefix, cause in (("a", "several"), ("b", "no duty"), ("%", "hex digits")):
        with pytest.raises(BadInput, match=cause):
            duty_status(tmp_path, prefix)


@in_a_loop
async def test_state_from_another_chain_or_an_earlier_one_of_the_same_name_is_refused(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path) as r:
        await r.until(lambda: "block_time" in r.node.services.journal.meta())
        await r.stop()
        original = r.settings
        async with Devnet(tmp_path / "reset", r.net.params, bus=False) as reset:
            reset.add_profile(tiny_verifier.model)
            reset.add_verifier(r.folder.operator)
            for changes, cause in (
                ({"id": "other-1"}, "is for chain_id"),
                ({"endpoints": reset.chain_urls}, "earlier chain"),
            ):
                r.settings = original.model_copy(update={"chain": original.chain.model_copy(update=changes)})
                with pytest.raises(BadInput, match=cause):
                    await r.start()


@in_a_loop
async def test_a_node_moved_between_commit_and_reveal_reveals_and_its_source_is_retired(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=2000, reveal_window_blocks=2000) as r:
        done, task_id = r.assign(), r.assign(peers=("vote", "silent"))
        await r.finished(done)
        await r.until(lambda: r.step(task_id) == "committed")
        source, export, owner = r.settings.state_dir, tmp_path / "export", (r.net.chain_id, r.address)
        with pytest.raises(BadInput, match="another process"):
            export_journal(source, export, "secret")
        salt = r.node.duties[task_id.hex(), 1].record.salt
        await r.stop()
        assert export_journal(source, export, "secret") == 1
        assert salt not in export.read_bytes()
        with pytest.raises(BadInput, match="was exported"):
            await r.start()

        (tmp_path / "cut").write_bytes(export.read_bytes()[:-21])
        for file, password in ((export, "wrong"), (tmp_path / "cut", "secret")):
            with pytest.raises(BadInput, match="password is wrong, or the file is damaged"):
                import_journal(file, tmp_path / "moved", password, *owner)
        assert import_journal(export, tmp_path / "moved", "secret", *owner) == 1
        with pytest.raises(BadInput, match="already holds"):
            import_journal(export, tmp_path / "moved", "secret", *owner)

        r.settings = r.settings.model_copy(update={"state_dir": tmp_path / "moved"})
        r.net.step(2000)
        await r.start()
        await r.until(lambda: r.step(task_id) == "revealed")
        r.net.step(2000)
        assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
        assert r.status(done)["receipt"]


def test_we_never_commit_unscored_nor_report_sound_data_nor_void_a_confirmed_report():
    for *flags, committed, reported in product(*[(False, True)] * 6, range(3), range(3)):
        now, peers = Situation(*flags), Peers(3, committed, reported)
        if committed + reported > 2 or (now.sound and not now.scorable):
            continue
        action = decide(now, peers)
        assert action != Action.COMMIT or (now.scored and now.scorable and not (now.reported and reported))
        assert action != Action.REPORT or not (now.sound or now.reported)


def test_margins_fit_both_the_default_windows_and_the_testnets():
    assert (decision_height(100, 120, 1.3), decision_height(100, 100_100, 1.3)) == (113, 100_076)
    assert (rescue_height(100, 110), rescue_height(100, 100_100), rescue_height(108, 110)) == (103, 110, 108)
