"""The decision to commit, report or wait, in every situation that it can be asked about."""

from itertools import product

import pytest

from verifier.node.policy import (
    Action,
    Data,
    Peers,
    Situation,
    Time,
    decide,
    rescue_height,
    time_at,
)

REPORTS = Action.REPORT, Action.REPORT_THE_FAILED


def situations():
    either = False, True
    for *parts, committed, reported, reported_all in product(
        Data, Time, either, (None, *REPORTS), either, (None, *either), either, *[range(3)] * 3
    ):
        now = Situation(*parts)
        has_tokens = now.data != Data.LACKING
        is_possible = (has_tokens or not now.can_commit) and (now.report or not now.report_landed)
        if is_possible and committed + reported <= 2 and reported_all <= reported:
            yield now, (peers := Peers(3, committed, reported, reported_all)), decide(now, peers)


def test_we_commit_only_to_values_that_we_have():
    assert not [now for now, _, action in situations() if action == Action.COMMIT and not now.can_commit]


def test_we_report_once_and_never_name_a_builder_that_served_us():
    for now, peers, action in situations():
        assert not (action in REPORTS and (now.report or now.data == Data.AWAITED))
        assert not (action == Action.REPORT and now.data == Data.SOUND)
        if action == Action.REPORT_THE_FAILED:
            assert now.builders_failed and peers.reported == 2


def test_a_narrow_report_waits_for_the_checks_that_need_the_model_but_not_past_the_decision():
    both_reported = Peers(3, reported=2, reported_all=2)
    cold = (Situation(Data.SOUND, time, can_commit=False, builders_failed=True) for time in Time)
    assert [decide(now, both_reported) for now in cold] == [Action.WAIT] * 2 + [Action.REPORT_THE_FAILED] * 2


@pytest.mark.parametrize("data", [Data.LACKING, Data.WITHOUT_VALUES])
@pytest.mark.parametrize(("is_refused", "due"), [(True, Time.HALFWAY), (False, Time.DECISION)])
def test_builders_that_all_refuse_are_reported_sooner_than_silent_ones(data, is_refused, due):
    for time in Time:
        action = decide(Situation(data, time, can_commit=False, is_refused=is_refused), Peers(3))
        assert action == (Action.REPORT if time >= due else Action.WAIT)


def test_we_never_void_a_report_that_is_confirmed():
    for now, peers, action in situations():
        if now.report == Action.REPORT and now.report_landed and peers.reported_all:
            assert action == Action.WAIT


def test_bad_data_is_committed_to_only_beside_a_peers_commit():
    for now, peers, action in situations():
        if action == Action.COMMIT and now.data != Data.SOUND:
            assert peers.committed == 2 or (peers.committed and now.time == Time.LAST_CALL)


def test_at_the_last_call_we_take_the_safe_conduct_wherever_there_is_one():
    for now, peers, action in situations():
        if now.time == Time.LAST_CALL and now.can_commit and peers.committed:
            is_excused = now.report == Action.REPORT and now.report_landed and peers.reported_all
            assert action == Action.COMMIT or is_excused


def test_a_larger_round_needs_two_thirds():
    assert [Peers(6, committed=count).back_a_commit for count in (2, 3)] == [False, True]
    assert [Peers(6, committed=count).rule_out_a_report for count in (2, 3)] == [False, True]


@pytest.mark.parametrize(
    ("window", "block_seconds", "decision", "last_call"),
    [(600, 0.5, 540, 584), (20, 1.25, 13, 15), (10, 1.25, 6, 7), (100_000, 5, 99_980, 99_990)],
)
def test_margins_fit_the_window(window, block_seconds, decision, last_call):
    times = [time_at(1000 + passed, 1000, 1000 + window, block_seconds) for passed in range(window + 1)]
    assert times == sorted(times)
    assert [times.index(time) for time in Time] == [0, window // 2, decision, last_call]


def test_builders_get_less_time_to_relay_as_the_deadline_nears():
    assert [rescue_height(100, deadline) for deadline in (700, 110, 104)] == [110, 103, 100]
