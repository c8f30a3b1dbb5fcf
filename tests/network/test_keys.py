"""Keystores, and the commands that make and read them."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from verifier.cli.app import app
from verifier.errors import BadInput
from verifier.network import keystore
from verifier.network.keystore import load_key
from verifier.protocol.signatures import SigningKey

# The PBKDF2 example of the Web3 Secret Storage definition.
FOREIGN = {
    "Crypto": {
        "cipher": "aes-128-ctr",
        "cipherparams": {"iv": "6087dab2f9fdbbfaddc31a909735c1e6"},
        "ciphertext": "5318b4d5bcd28de64ee5559e671353e16f075ecae9f99c7a79a38af5f869aa46",
        "kdf": "pbkdf2",
        "kdfparams": {
            "c": 262144,
            "dklen": 32,
            "prf": "hmac-sha256",
            "salt": "ae3cd4e7013836a3df6bd7241b12db061dbe2c6785853cce422d148a624ce0bd",
        },
        "mac": "517ead924a9d0dc3124507e3393d175ce3ff7c1e96529c6c555ce9e51205e9b2",
    },
    "version": 3,
}
FOREIGN_KEY = SigningKey(bytes.fromhex("7a28b5ba57c53603b0b07b56bba752f7784bf506fa95edc395f5cf6c7514fe9d"))


@pytest.fixture(autouse=True)
def cheap_keys(monkeypatch, tmp_path):
    monkeypatch.setattr(keystore, "SCRYPT_COST", 16)
    monkeypatch.setenv(keystore.PASSWORD_VARIABLE, "word")
    monkeypatch.chdir(tmp_path)


def run(command, stdin=None):
    return json.loads(CliRunner().invoke(app, f"{command} --json", stdin, catch_exceptions=False).stdout)


def test_new_key_is_private_and_never_overwritten(tmp_path):
    made, path = run("keys new keys/service.json"), tmp_path / "keys/service.json"
    assert path.stat().st_mode & 0o777 == 0o600
    assert load_key(path, "word").secret.hex() not in path.read_text() + str(made)
    for command in ("new", "import"):
        with pytest.raises(BadInput, match="never overwritten"):
            run(f"keys {command} keys/service.json", FOREIGN_KEY.secret.hex())
    assert run("keys show keys/service.json") == made


def test_password_comes_from_a_file_a_variable_or_stdin(tmp_path, monkeypatch):
    made = run("keys new key.json")
    monkeypatch.setenv(keystore.PASSWORD_VARIABLE, "another")
    with pytest.raises(BadInput, match="wrong password"):
        run("keys show key.json")
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfword\r\n\r\n")
    assert run("keys show key.json --password-file password") == made
    monkeypatch.delenv(keystore.PASSWORD_VARIABLE)
    assert run("keys show key.json", "word\r\n") == made
    with pytest.raises(BadInput, match="stdin has ended"):
        run("keys show key.json")
    with pytest.raises(BadInput, match="empty"):
        run("keys new other.json", "\n")


def test_keys_are_imported_from_hex_and_from_a_foreign_keystore(tmp_path, monkeypatch):
    assert (
        run("keys import a.json", f"0x{FOREIGN_KEY.secret.hex().upper()}\n")["address"] == FOREIGN_KEY.address
    )
    for digits in ("12", "00" * 32, "ff" * 32):
        with pytest.raises(BadInput, match="private key"):
            run("keys import b.json", digits)
    (tmp_path / "foreign.json").write_text(json.dumps(FOREIGN), encoding="utf-8-sig")
    monkeypatch.setenv(keystore.PASSWORD_VARIABLE, "testpassword")
    assert run("keys import b.json --from foreign.json")["address"] == FOREIGN_KEY.address


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ("[" * 50_000, "not a version 3"),
        ({"version": 4, "crypto": {}}, "not a version 3"),
        ({"version": 3, "crypto": []}, "damaged"),
        ({"version": 3, "crypto": {"kdf": "scrypt", "kdfparams": {"n": 2**40, "r": 8, "p": 1}}}, "more work"),
    ],
    ids=["nested", "version", "damaged", "costly"],
)
def test_bad_keystore_names_its_cause(tmp_path, document, reason):
    (tmp_path / "key.json").write_text(document if isinstance(document, str) else json.dumps(document))
    with pytest.raises(BadInput, match=reason):
        load_key(tmp_path / "key.json", "word")


def test_deep_json_is_still_an_error_and_no_crash_once_a_key_is_loaded(tmp_path):
    (tmp_path / "key").write_text(json.dumps(FOREIGN))
    script = (
        "import json, pathlib; from verifier.network.keystore import load_key; "
        "load_key(pathlib.Path('key'), 'testpassword'); json.loads('[' * 200_000)"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1 and "RecursionError" in ran.stderr
