"""`probe` against scripted servers on loopback, and the report and exit codes that it shares with `check`."""

import json
import os
from contextlib import closing
from itertools import count
from random import Random

import pytest

from support.server import Server, serving
from support.tasks import run_verifier
from verifier.audit.provider_report import ProviderReport
from verifier.errors import BadInput, Unavailable
from verifier.task.probe.endpoint import Endpoint, base_url
from verifier.task.probe.questions import fresh_question
from verifier.task.probe.run import Probe, served_name
from verifier.task.transcripts.check import Checker, chosen_model

KEY = "sk-a-secret-key"


def api(server, interfere=lambda body: None):
    seeds = count()

    def reply(path, headers, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny"}]}
        assert path == ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        return interfere(body) or (200, server.answer(body, next(seeds)) | {"echo": headers["Authorization"]})

    return reply


def probed(verifier, reply, budget=2000, **options):
    checker, saved, waits = Checker(verifier), [], []
    with serving(reply) as url, closing(Endpoint(url, sleep=waits.append)) as endpoint:
        probe = Probe(endpoint, checker, budget=budget, answers=3, random=Random(0), **options)
        list(probe.run(saved.append))
    return probe, checker.totals()["providers"].get(probe.provider), saved, waits


@pytest.mark.parametrize(
    ("quirks", "conclusion", "most"),
    [
        ({}, "this_model", 5),
        ({"noise": 0.3}, "cheaper_copy", 6),
        ({"noise": 2, "forges": True}, "altered", 6),
    ],
)
def test_it_stops_as_soon_as_the_evidence_decides(tiny, calibrated, quirks, conclusion, most):
    probe, verdict, saved, _ = probed(calibrated, api(Server(tiny.folder, **quirks)))
    assert (probe.stopped, verdict["conclusion"]) == ("decided", conclusion) and probe.asked <= most
    assert calibrated.check(saved).providers == {probe.provider: verdict}


def test_a_server_that_gives_too_little_costs_the_budget_and_no_more(tiny, calibrated):
    probe, verdict, saved, _ = probed(
        calibrated, api(Server(tiny.folder, shape="text")), budget=100, is_chat=False
    )
    assert (probe.stopped, verdict["conclusion"], probe.gives["logprobs"]) == (
        "budget",
        "not_enough_evidence",
        0,
    )
    assert 40 < sum(pair["response"]["usage"]["completion_tokens"] for pair in saved) <= 100


@pytest.mark.parametrize("is_named", [True, False])
def test_it_keeps_every_feature_but_those_that_the_server_refuses(tiny, calibrated, is_named):
    def strict(body):
        wrong = [key for key in ("top_k", "seed") if key in body] + ["top_logprobs"] * (
            body["top_logprobs"] > 5
        )
        return wrong and (400, {"error": {"message": f"unsupported: {wrong[0] if is_named else ''}"}})

    probe, verdict, saved, _ = probed(calibrated, api(Server(tiny.folder), strict))
    last = saved[-1]["request"]
    assert (verdict["decision"], probe.gives["seed"], last["top_logprobs"]) == ("approved", False, 5)
    assert last["return_token_ids"] and last["top_p"] == 1 and "top_k" not in last


def test_it_waits_as_the_server_asks_and_keeps_its_answers_when_shut_out(tiny, calibrated):
    script = [
        (429, {}, {"Retry-After": "7"}),
        (429, {}, {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m500ms"}),
        None,
        (429, {}, {"Retry-After": "86400"}),
    ]
    probe, verdict, _, waits = probed(calibrated, api(Server(tiny.folder), lambda body: script.pop(0)))
    assert (waits, verdict["answers"]) == ([7, 60.5], 1) and "86,400 s" in probe.stopped


def test_requests_keep_to_the_stated_rate():
    waits = []
    with (
        serving(lambda *_: (200, {})) as url,
        closing(Endpoint(url, requests_a_minute=0.1, sleep=waits.append)) as slow,
    ):
        slow.models(), slow.models()
    assert len(waits) == 1 and 400 < waits[0] <= 600


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, {"error": {"message": f"bad key {KEY}"}}), r"bad key \[key\].*VERIFIER_API_KEY"),
        ((404, {"detail": "no such model"}), "404: no such model"),
        ((307, {}, {"Location": "/elsewhere"}), "redirect is not followed"),
        ((200, b"<html>"), "not in JSON"),
        ((200, b" " * 2000), "more than"),
        ((503, {}), "503"),
    ],
)
def test_a_server_that_cannot_be_asked_gives_one_clear_error(reply, cause, monkeypatch):
    monkeypatch.setattr("verifier.task.probe.endpoint.MAX_RESPONSE_BYTES", 1000)
    with (
        serving(lambda *_: reply) as url,
        closing(Endpoint(url, KEY, sleep=lambda seconds: None)) as endpoint,
        pytest.raises((BadInput, Unavailable), match=cause) as raised,
    ):
        endpoint.complete({})
    assert KEY not in str(raised.value)


def test_urls_are_taken_as_people_paste_them_and_never_carry_a_key_in_the_clear():
    for text in ("https://a.example", "https://a.example/v1/", " https://a.example/v1/chat/completions"):
        assert base_url(text) == "https://a.example/v1"
    for text, cause in (
        ("a.example", "must begin"),
        ("https://me:pw@a.example", "password"),
        ("http://a.example", "clear"),
    ):
        with pytest.raises(BadInput, match=cause):
            Endpoint(text, KEY)


def test_the_served_model_is_found_by_name_or_must_be_chosen():
    listed = {"data": [{"id": name} for name in ("other", "org/Small-Chat", "small-chat-turbo")]}
    with serving(lambda *_: (200, listed)) as url, closing(Endpoint(url)) as endpoint:
        assert served_name(endpoint, "maker/small-chat") == "org/Small-Chat"
        with pytest.raises(BadInput, match="--served-model"):
            served_name(endpoint, "maker/large")


def test_questions_do_not_repeat():
    random = Random(0)
    assert len({fresh_question(random) for _ in range(2000)}) == 2000


def test_a_hub_name_selects_its_bundled_profile_and_a_wrong_folder_is_named():
    model, folder, is_stand_in = chosen_model(None, "huggingfacetb/smollm2-135m-instruct")
    assert (model.folder.name, folder, is_stand_in) == ("smollm2-135m", None, False)
    with pytest.raises(BadInput, match="no model folder at"):
        chosen_model(None, "./absent")


@pytest.mark.parametrize("show_text", [False, True])
def test_the_report_shows_prompts_only_when_asked_and_all_text_stays_text(tiny, calibrated, show_text):
    checker, markup = Checker(calibrated), "<script>x</script>"
    report = ProviderReport(checker, show_text=show_text)
    pair = Server(tiny.folder).pair(f"private {markup}", temperature=0)
    list(checker.check([pair | {"id": markup, "provider": markup}]))
    page = report.html()
    assert "serves this model" in page and "<script" not in page and ("private" in page) == show_text


def test_the_command_saves_private_pairs_without_the_key_and_fails_on_a_rejection(tiny, calibrated, tmp_path):
    common = "--profile", calibrated.model.folder, "--json", "--fail-on", "rejected"
    environment = os.environ | {"VERIFIER_API_KEY": KEY, "OPENAI_API_KEY": "not-for-this-server"}
    with serving(api(Server(tiny.folder, noise=0.3))) as url:
        done = run_verifier("probe", url, *common, "--report", "page.html", cwd=tmp_path, env=environment)
    totals = json.loads(done.stdout.splitlines()[-1])["totals"]
    saved = tmp_path / totals["probe"]["saved"]
    assert (done.returncode, totals["probe"]["stopped"], saved.stat().st_mode & 0o777) == (
        1,
        "decided",
        0o600,
    )
    assert '"Bearer [key]"' in saved.read_text() and "answer 2" in done.stderr
    assert "cheaper copy" in (page := (tmp_path / "page.html").read_text())
    assert KEY not in saved.read_text() + page + done.stdout + done.stderr
    assert calibrated.check(saved).providers == totals["providers"]
