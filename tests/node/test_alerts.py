"""The alert rules that we ship, against the node's own series and through Prometheus's own tool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from verifier.node.metrics import Metrics

RULES = Path(__file__).parents[2] / "monitoring" / "alerts.yml"
HEALTHY = {
    "up": 1,
    "verifier_fee_balance": 1_000_000,
    "verifier_fees_needed": 18_000,
    "verifier_bond": 2_000_000,
    "verifier_bond_needed": 1_000_000,
    "verifier_support_seconds_left": 1_000_000,
    "verifier_start_seconds": 60,
    "verifier_commit_window_seconds": 300,
}
ONCE, OFTEN = "0x39 1x20", "0+1x60"  # a sample a minute, judged at the 60th
IDLE = "VerifierTakesNoDuties"
CASES = [
    ({}, []),
    ({"up": "1x58 0x1", "verifier_at_risk": "1x58 stale"}, ["VerifierDownWithDuties"]),
    ({"up": "1x50 0x9", "verifier_at_risk": "1x45 0x4 stale"}, ["VerifierDown"]),
    ({"up": "_x61"}, ["VerifierDown"]),
    ({'verifier_obstacle{name="chain"}': "0x55 1x4", "verifier_at_risk": 1}, ["VerifierBlindWithDuties"]),
    ({'verifier_obstacle{name="model"}': "0x55 1x4", "verifier_queue_duties": 1}, ["VerifierCannotScore"]),
    ({'verifier_obstacle{name="model"}': "0x55 1x4"}, []),
    ({'verifier_obstacle{name="disk"}': 1}, [IDLE]),
    ({'verifier_obstacle{name="draining"}': 1}, []),
    ({'verifier_obstacle{name="key"}': "0x55 1x4"}, ["VerifierKeyTrouble"]),
    ({'verifier_duties_total{outcome="missed"}': ONCE}, ["VerifierDutyFailed"]),
    ({'verifier_duties_total{outcome="revealed"}': OFTEN}, []),
    ({"verifier_jail_count": 1}, ["VerifierJailed"]),
    ({"verifier_jail_count": 2, 'verifier_obstacle{name="jail"}': 1}, ["VerifierOneMissFromABan", IDLE]),
    ({'verifier_blocks_left_bucket{le="3.0",message="reveal"}': ONCE}, ["VerifierCloseToADeadline"]),
    ({'verifier_blocks_left_bucket{le="5.0",message="reveal"}': OFTEN}, []),
    ({'verifier_faults_total{part="engine"}': OFTEN}, ["VerifierKeepsFailing"]),
    ({'verifier_self_rescues_total{message="commit"}': OFTEN}, ["VerifierRescuesItself"]),
    ({"verifier_endpoints_failing": 1}, ["VerifierEndpointFailing"]),
    ({"verifier_streams_missing": 1}, ["VerifierStreamMissing"]),
    ({'verifier_rounds_total{agreement="outvoted"}': OFTEN}, ["VerifierOutvoted"]),
    ({"verifier_disputed_total": ONCE}, ["VerifierDisputedTask"]),
    ({"verifier_fee_balance": 50_000}, ["VerifierFeesLow"]),
    ({"verifier_bond": 0}, ["VerifierBondLow"]),
    ({"verifier_support_seconds_left": 86_400}, ["VerifierSupportLapsing"]),
    ({"verifier_start_seconds": 240}, ["VerifierSlowToStart"]),
    (dict.fromkeys(HEALTHY.keys() - {"up"}, " ".join(["NaN"] * 61)), []),  # before the chain has been read
]


def series_at_start():
    def name(sample):
        labels = ",".join(f'{key}="{value}"' for key, value in sorted(sample.labels.items()))
        return f"{sample.name}{{{labels}}}" if labels else sample.name

    return {name(sample) for family in Metrics().registry.collect() for sample in family.samples}


def test_every_series_that_a_rule_or_a_case_names_exists_before_anything_has_happened():
    there, text = series_at_start() | {"up"}, RULES.read_text()
    assert set(re.findall(r"verifier_\w+", text)) <= {name.partition("{")[0] for name in there}
    assert {name for changes, _ in CASES for name in changes} <= there
    for metric, label, values in re.findall(r'(verifier_\w+)\{(\w+)(?:=~|=|!=)"([a-z_|]+)"\}', text):
        assert {f'{metric}{{{label}="{value}"}}' for value in values.split("|")} <= there


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_each_alert_fires_for_its_trouble_and_for_no_other(tmp_path):
    def scraped(name, values):
        target = 'job="verifier",instance="node"'
        series = name.replace("{", f"{{{target},") if "{" in name else f"{name}{{{target}}}"
        return {"series": series, "values": values if isinstance(values, str) else f"{values}x60"}

    def case(changes, alerts):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "name": str(changes),
            "interval": "1m",
            "input_series": [scraped(*item) for item in (HEALTHY | changes).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "60m", "exp_samples": firing}],
        }

    assert {alert for _, alerts in CASES for alert in alerts} == set(
        re.findall(r"alert: (\w+)", RULES.read_text())
    )
    document = {"rule_files": [str(RULES)], "tests": [case(*item) for item in CASES]}
    (path := tmp_path / "cases.yml").write_text(json.dumps(document))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
