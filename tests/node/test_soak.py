import json

from support.tasks import run_verifier


def test_a_short_soak_with_faults_misses_nothing():
    done = run_verifier("devnet", "soak", "--tasks", 20, "--seed", 1, "--faults", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["missed"], report["conflicting"], report["early_salts"]) == (0, 0, 0, 0)
    assert report["revealed"] + report["reported"] == report["tasks"] == 20
    assert report["kills"] and report["faults"]
