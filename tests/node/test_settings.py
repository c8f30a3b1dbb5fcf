"""The settings as operators write them, and what is left of wrong ones."""

import pytest

from verifier.errors import BadInput
from verifier.node.journal.store import Journal
from verifier.node.salvage import salvage_settings, settings_to_run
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
        (f"{CONFIG}[Bus]\nenabled = true".encode(), r"remove the \[bus\] table.*CHANGELOG"),
        (f'{CONFIG}[engine]\nurl = "http://127.0.0.1:8000"'.encode(), "go together"),
        (b"operator = ", "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 9000, "too many digits"),
        (f"{CONFIG}version = 0x{'f' * 9000}".encode(), "profiles.0.version"),
        (b"a." * 30_000 + b"a = 1", "30,000 dots"),
        (b"[" + b"a." * 900 + b"a]\n" + b"".join(b"k%d = 1\n" % n for n in range(60_000)), "lines"),
        (f'{CONFIG}[engine]\nweight_memory = "1,5GB"'.encode(), "not a size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(config, content, cause):
    config.write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load_settings(config)


def test_the_engines_settings_are_read_as_people_write_them(config):
    config.write_text(f'{CONFIG}[engine]\nweight_memory = "18 GB"\nfp8_scales = "Power-of-two"')
    engine = load_settings(config).engine
    assert (engine.weight_memory, engine.fp8_scales) == (18 * 10**9, "power-of-two")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (OPERATOR, OPERATOR[:-1]),
        ('id = "test-1"', "id = test-1"),
        ('id = "test-1"', 'id = "test-1"\nid = "twice"\ngas_price = -1\nunknown = 1'),
        ('["http', '["ftp://fallback", "http'),
        ("[[profiles]]", "[[profiles]"),
        ("abab", "xyxy"),
        ("[chain]", "metrics = 5\n[duties]\nmax_at_risk = 'two'\n[nonsense]\n[chain]"),
        ('"profile"', '"profile'),
    ],
)
def test_a_mistake_anywhere_leaves_the_journal_the_key_and_an_endpoint(config, right, wrong):
    with Journal(config.parent / "elsewhere") as journal:
        journal.set_meta(chain_id="test-1", operator=OPERATOR)
    config.write_text(f'state_dir = "elsewhere"\nkey.keystore = "k.json"\n{CONFIG.replace(right, wrong, 1)}')
    with pytest.raises(BadInput):
        load_settings(config)
    saved = salvage_settings(config)
    assert (saved.operator, saved.chain.id) == (OPERATOR, "test-1")
    assert (saved.chain.endpoints, saved.key.keystore.name) == (["http://127.0.0.1:1317"], "k.json")


def test_nothing_is_salvaged_without_an_endpoint_or_a_journal(config):
    assert salvage_settings(config) is None
    with Journal(config.parent / "state") as journal:
        journal.set_meta(chain_id="test-1", operator=OPERATOR)
    config.write_text(CONFIG.replace("http:", "ftp:"))
    assert salvage_settings(config) is None


def test_an_empty_journal_from_a_killed_first_start_is_no_mistake(config):
    (config.parent / "state").mkdir()
    (config.parent / "state" / "journal.sqlite").touch()
    assert settings_to_run(config) == (load_settings(config), None)
