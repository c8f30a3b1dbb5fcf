"""`check`: what it makes of each line, of a file, and of a Worker's lines together."""

import gzip
import itertools
import json
import math

import numpy as np
import pytest

from support.assessment import CONTEXT, TOP_K, checked, finding, judged, statuses, without
from support.tasks import run_verifier
from verifier.devnet.kinds import WorkerKind
from verifier.errors import BadInput
from verifier.task.transcripts import check, reading
from verifier.task.transcripts.check import check_transcripts
from verifier.task.transcripts.reading import read_lines

CLAIMS = "logprobs", "top_ids", "top_logprobs"
END, OTHER_END = 257, 258


def with_rows(line, change):
    rows = [change(ids, top) for ids, top in zip(line["top_ids"], line["top_logprobs"], strict=True)]
    return line | {"top_ids": [ids for ids, _ in rows], "top_logprobs": [top for _, top in rows]}


@pytest.mark.parametrize(
    ("absent", "verdict", "grade"),
    [
        ((), "PASS", "E3"),
        (CLAIMS, None, "E2"),
        (CLAIMS[1:], None, "E2"),
        (("sampling",), "PASS", "E1"),
        (("finish_reason",), "PASS", "E1"),
        (("messages",), "PASS", "E0"),
        (("text",), "PASS", "E0"),
    ],
)
def test_absent_evidence_lowers_the_grade_and_never_rejects(tiny, calibrated, absent, verdict, grade):
    result = judged(calibrated, without(tiny.transcript(), *absent))
    assert (result["verdict"], result["grade"]) == (verdict, grade)
    assert result["decision"] == ("needs_review" if absent else "approved")


@pytest.mark.parametrize("number", [-math.inf, math.inf, math.nan, 0.5, 1e308, -9999.0, None])
@pytest.mark.parametrize("key", ["logprobs", "top_logprobs"])
def test_one_impossible_logprob_needs_review(tiny, calibrated, key, number):
    line = tiny.transcript()
    (line[key] if key == "logprobs" else line[key][5])[5] = number
    result = judged(calibrated, line)
    assert result["decision"] == "needs_review"
    assert any(f["worst_positions"][:1] == [5] for f in result["findings"] if f["status"] == "review")


def test_logprobs_that_are_all_off_by_a_constant_are_rejected(tiny, calibrated):
    line = with_rows(tiny.transcript(), lambda ids, top: (ids, [x - 1 for x in top]))
    found = statuses(judged(calibrated, line | {"logprobs": [x - 1 for x in line["logprobs"]]}))
    assert (found["model"], found["level"]) == ("pass", "fail")


@pytest.mark.parametrize("width", [0, 1, 4, 5, TOP_K - 1])
def test_rows_narrower_than_k_get_no_verdict_and_five_suffice_for_approval(tiny, calibrated, width):
    result = judged(calibrated, with_rows(tiny.transcript(), lambda ids, top: (ids[:width], top[:width])))
    assert (result["verdict"], result["decision"]) == (None, "approved" if width >= 5 else "needs_review")
    cheat = with_rows(
        tiny.transcript(kind=WorkerKind.OTHER_MODEL), lambda ids, top: (ids[:width], top[:width])
    )
    assert statuses(judged(calibrated, cheat))["level"] == "fail"


@pytest.mark.parametrize("kind", [WorkerKind.HONEST, WorkerKind.QUANTISED])
@pytest.mark.parametrize("extra", [1, 10_000])
def test_padding_a_row_changes_nothing(tiny, calibrated, kind, extra):
    line = tiny.transcript(kind=kind)
    padded = with_rows(line, lambda ids, top: ([*range(1000, 1000 + extra), *ids], [-99.0] * extra + top))
    assert judged(calibrated, padded) == judged(calibrated, line)


def test_a_row_that_repeats_its_best_token_is_not_approved(tiny, calibrated):
    line = with_rows(tiny.transcript(), lambda ids, top: (ids[:1] * TOP_K, top[:1] * TOP_K))
    assert statuses(judged(calibrated, line))["claims"] == "review"


@pytest.mark.parametrize(("lead", "status"), [(0, "pass"), (0.125, "review")])
def test_a_greedy_token_may_tie_with_the_best_of_its_own_list_but_not_trail_it(
    tiny, calibrated, lead, status
):
    line = tiny.transcript()
    ids, top = line["top_ids"][3], line["top_logprobs"][3]
    ids[:2], top[:2] = (ids[1], ids[0]), (top[0] + lead, top[0])
    assert finding(judged(calibrated, line), "excluded")["status"] == status


@pytest.mark.parametrize(
    ("tokens", "reason", "settings", "status"),
    [
        ([40, END], "stop", {}, "pass"),
        ([40, OTHER_END], "Stop", {}, "pass"),
        ([END], "stop", {}, "pass"),
        ([40, 41], "stop", {}, "review"),
        ([40, 41], "stop", {"stop_token_ids": [41]}, "pass"),
        ([40, 41], "stop", {"stop": "J"}, "pass"),
        ([40, 41], "stop", {"stop": ["never"]}, "review"),
        ([40, 41], "length", {"max_tokens": 2}, "pass"),
        ([40, 41], "length", {"max_tokens": 3}, "review"),
        ([40, 41], "length", {}, "unchecked"),
        ([40, 41, END], "stop", {"max_tokens": 2}, "fail"),
        ([OTHER_END, 41, END], "stop", {}, "fail"),
        ([END, 41], "length", {"max_tokens": 2, "ignore_eos": True}, "pass"),
        ([], "stop", {}, "review"),
    ],
)
def test_the_finish_reason_must_fit_the_tokens(calibrated, tokens, reason, settings, status):
    line = {
        "input_token_ids": [1],
        "generated_token_ids": tokens,
        "finish_reason": reason,
        "sampling": settings,
    }
    assert statuses(judged(calibrated, line))["length"] == status


@pytest.mark.parametrize(("text", "status"), [("IJ<|start|>K", "pass"), ("I", "pass"), ("IJ!K", "fail")])
def test_text_may_be_as_a_server_writes_it_and_no_other(calibrated, text, status):
    line = {"input_token_ids": [1], "generated_token_ids": [40, 41, 256, 42], "sampling": {"stop": "JK"}}
    assert statuses(judged(calibrated, line | {"text": text}))["text"] == status


def test_bad_lines_are_reported_by_number_and_the_rest_are_judged(tiny, calibrated):
    good = tiny.transcript()
    bad = {
        "not a JSON object": [good],
        "without its answer": without(good, "generated_token_ids", "text"),
        "'input_token_ids.0'": good | {"input_token_ids": [-1]},
        "not below 320": good | {"input_token_ids": [320]},
        "exceed the context": good | {"input_token_ids": [1] * (CONTEXT - 23)},
        "24 generated tokens, but 25 rows in logprobs": good | {"logprobs": [-1.0] * 25},
        "differ in shape": good | {"top_ids": [[1]] * 24},
        "'sampling.temperature'": good | {"sampling": {"temperature": math.nan}},
        "worker is neither": good | {"worker": ["a"]},
        "'choices'": {"request": {}, "response": {"choices": []}},
        "neither messages nor a prompt": {"request": {}, "response": {"choices": [{"text": "a"}]}},
    }
    at_the_limit = good | {"input_token_ids": [1] * (CONTEXT - 24)}
    (*results, fits, last), totals = checked(calibrated, *bad.values(), at_the_limit, good)
    for number, (cause, result) in enumerate(zip(bad, results, strict=True), 1):
        assert result["error"].startswith(f"line {number}: ") and cause in result["error"]
        assert result["decision"] is None
    assert "error" not in fits
    assert (last["decision"], totals["checked"], totals["bad_lines"]) == ("approved", 2, len(bad))


def as_pair(line, style):
    rows = [list(zip(*row, strict=True)) for row in zip(line["top_ids"], line["top_logprobs"], strict=True)]
    emitted = list(zip(line["generated_token_ids"], line["logprobs"], strict=True))
    choice = {"finish_reason": line["finish_reason"], "prompt_token_ids": line["input_token_ids"]}
    if style == "sglang":
        choice["meta_info"] = {
            "output_token_logprobs": [[x, id, None] for id, x in emitted],
            "output_top_logprobs": [[[x, id, None] for id, x in row] for row in rows],
        }
    else:
        choice["token_ids"] = line["generated_token_ids"]
        choice["logprobs"] = {
            "token_logprobs": line["logprobs"],
            "top_logprobs": [{f"token_id:{id}": x for id, x in row} for row in rows],
        }
    request = {"prompt": line["input_token_ids"]} if style == "completion" else {"messages": line["messages"]}
    choice |= {"text": line["text"]} if style == "completion" else {"message": {"content": line["text"]}}
    return {"request": request | line["sampling"], "response": {"id": line["id"], "choices": [choice]}}


@pytest.mark.parametrize("style", ["completion", "sglang"])
@pytest.mark.parametrize("kind", [WorkerKind.HONEST, WorkerKind.QUANTISED])
def test_a_saved_pair_is_judged_as_its_transcript_is(tiny, calibrated, style, kind):
    line = tiny.transcript(kind=kind, temperature=1.0)
    pair, plain = judged(calibrated, as_pair(line, style)), judged(calibrated, line)
    assert without(pair, "findings") == without(plain, "findings")
    assert statuses(pair) == statuses(plain)


def test_sglangs_logprobs_after_temperature_are_not_held_against_it(tiny, calibrated):
    import torch
    from transformers import AutoModelForCausalLM

    line = tiny.transcript(temperature=0.5)
    prompt, generated = line["input_token_ids"], line["generated_token_ids"]
    logits = AutoModelForCausalLM.from_pretrained(tiny.folder)(torch.tensor([prompt + generated])).logits
    tempered = (logits[0, len(prompt) - 1 : -1] / 0.5).log_softmax(-1).detach().numpy()
    line["logprobs"] = tempered[range(len(generated)), generated].tolist()
    line["top_logprobs"] = np.take_along_axis(tempered, np.array(line["top_ids"]), 1).tolist()
    assert statuses(judged(calibrated, as_pair(line, "sglang")))["model"] == "pass"
    assert statuses(judged(calibrated, line))["model"] == "fail"


def test_workers_are_pooled_by_name_and_a_repeated_task_counts_once(tiny, calibrated):
    honest = [tiny.transcript(f"prompt {n}", temperature=1, seed=n) | {"worker": "a"} for n in (1, 3, 5)]
    cheat = [tiny.transcript(f"prompt {n}", WorkerKind.QUANTISED) for n in range(2)]
    again = [cheat[0] | {"worker": "b", "id": n} for n in range(8)]
    _, totals = checked(calibrated, *honest, *again, *(line | {"worker": "c"} for line in cheat))
    records = {name: (record["decision"], record["tasks"]) for name, record in totals["workers"].items()}
    assert records == {"a": ("approved", 3), "b": ("needs_review", 1), "c": ("rejected", 2)}
    assert totals["repeated"] == 7


def test_the_distinct_answers_to_one_easy_request_are_not_evidence(tiny, calibrated):
    line = without(tiny.transcript(tokens=1), *CLAIMS, "text") | {
        "worker": "a",
        "sampling": {"temperature": 1},
    }
    _, totals = checked(calibrated, *(line | {"generated_token_ids": [id]} for id in range(100)))
    assert totals["workers"]["a"]["sampled"] == 1


def test_results_stream_and_the_tables_are_bounded(tiny, calibrated, monkeypatch):
    monkeypatch.setattr(check, "MAX_WORKERS", 3)
    monkeypatch.setattr(check, "REMEMBERED", 2)
    line = tiny.transcript()
    endless = (line | {"worker": n} for n in itertools.count())
    assert next(check_transcripts(endless, calibrated))["decision"] == "approved"
    _, totals = checked(calibrated, *(line | {"worker": n} for n in range(10)))
    assert (len(totals["workers"]), totals["unpooled"], totals["checked"]) == (3, 7, 10)


def read(path, data):
    path.write_bytes(data)
    return [(line.number, line.content) for line in read_lines(path)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, pack):
    data = b'\xef\xbb\xbf{"a": 1}\r\n\r\n  \n\xef\xbb\xbf{"a": "\xe2\x80\xa8"}'
    assert read(tmp_path / "file", pack(data)) == [(1, {"a": 1}), (4, {"a": "\u2028"})]


def test_unreadable_lines_name_their_cause_and_lose_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_LENGTH", 1000)
    lines = [b'{"a": "\xff"}', b"[" * 900, b"x" * 5000, b"{}"]
    (*bad, last) = read(tmp_path / "file", b"\n".join(lines))
    for (_, error), cause in zip(bad, ("not UTF-8", "recursion limit", "longer than"), strict=True):
        assert isinstance(error, BadInput) and cause in str(error)
    assert last == (4, {})


def test_a_truncated_gzip_keeps_the_lines_before_the_cut(tmp_path):
    data = gzip.compress(b"".join(b'{"n": %d}\n' % n for n in range(20_000)))
    *good, (_, error) = read(tmp_path / "file", data[:-100])
    assert len(good) > 15_000 and "gzip stream is damaged" in str(error)


def test_the_command_prints_a_line_each_then_totals_and_exits_2_on_a_bad_line(tiny, tmp_path):
    line = json.dumps(tiny.transcript() | {"worker": "a"})
    done = run_verifier("check", "-", "--model", tiny.folder, "--json", input=f"oops\n{line}\n")
    bad, good, last = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 2 and "line 1" in done.stderr and "line 1" in bad["error"]
    assert good.keys() >= {"id", "verdict", "decision", "grade", "summary", "findings"}
    assert (good["verdict"], good["decision"], good["summary"]["finite_count"]) == (None, "approved", 24)
    assert last["totals"]["workers"]["a"]["decision"] == "approved"


def test_the_table_escapes_ids_and_a_rejection_exits_0(tiny, calibrated, tmp_path):
    line = tiny.transcript(kind=WorkerKind.QUANTISED) | {"id": "\x1b[2J", "worker": "\x07"}
    (tmp_path / "file").write_text(json.dumps(line))
    done = run_verifier("check", tmp_path / "file", "--profile", calibrated.model.folder)
    assert done.returncode == 0 and "rejected" in done.stdout
    assert "\\x1b[2J" in done.stdout and not set(done.stdout) & set("\x1b\x07")
