import json

from support.tasks import run_verifier


def test_the_demo_passes_the_honest_worker_and_fails_the_other(tmp_path):
    done = run_verifier("demo", "--json", cwd=tmp_path)
    tasks = json.loads(done.stdout)["tasks"]
    outcomes = [
        (task["worker"], task["verdict"], task["round"], task["assessment"]["decision"]) for task in tasks
    ]
    assert outcomes == [("honest", "PASS", "PASS", "approved"), ("other-model", "REJECT", "FAIL", "rejected")]
    for task in tasks:
        announced, selected, *_, settled = task["heights"].values()
        assert selected - announced > 2 and settled > task["heights"]["all revealed"] and all(task["pay"])
    assert not list(tmp_path.iterdir())
