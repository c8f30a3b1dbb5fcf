"""What was delivered against what the tokens spell, and against what the request ordered."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.assessment import finding, judged, statuses
from support.server import Server
from verifier import Verifier
from verifier.devnet.tiny import write_tiny_model
from verifier.models.build import build_profile

END = 257
PAY = {"to": "Zoë", "amount": 25, "now": True}
CALL = json.dumps({"name": "pay", "arguments": PAY})
TAGS = "<function=pay>\n<parameter=to>\nZoë\n</parameter><parameter=amount>25</parameter>"
TAGS += "<parameter=now>True</parameter></function>"
TOOL = {"type": "function", "function": {"name": "pay", "parameters": {"required": ["to"]}}}
WRITTEN_CALLS = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"[TOOL_CALLS] [{CALL}]",
    f"[TOOL_CALLS]pay[ARGS]{json.dumps(PAY)}",
    CALL.replace("arguments", "parameters"),
    f"<tool_call>\n{TAGS}\n</tool_call>",
    "<tool_call>pay"
    + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in PAY.items())
    + "</tool_call>",
]


def calling(arguments=PAY, name="pay", times=1):
    return {"tool_calls": [{"function": {"name": name, "arguments": json.dumps(arguments)}}] * times}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Judges a message against the tokens of a given text, with room for long ones."""
    verifier = Verifier(write_tiny_model(tmp_path_factory.mktemp("long")), device="cpu")

    def served(tokens, message=None, reason="stop", usage=None, **request):
        ids = verifier.tokenizer.encode(tokens) + [END] * (reason == "stop" and "stop" not in request)
        choice = {"token_ids": ids, "prompt_token_ids": [1], "finish_reason": reason}
        choice["message"] = {"content": tokens} if message is None else message
        return judged(verifier, {"request": request, "response": {"choices": [choice], "usage": usage}})

    with verifier:
        yield served


@pytest.mark.parametrize("written", WRITTEN_CALLS)
def test_a_tool_call_passes_only_if_it_is_exactly_the_one_written(served, written):
    assert statuses(served(written, calling()))["text"] == "pass"
    assert statuses(served(f"Paying.\n{written}", calling() | {"content": "Paying."}))["text"] == "pass"
    assert statuses(served(f"{written}\n{written}", calling(times=2)))["text"] == "pass"
    changes = {"amount": 2500}, {"amount": 2}, {"amount": "250"}, {"to": "Zo"}, {"now": 1}, {"again": True}
    for tokens, message in [
        *((written, calling(PAY | change)) for change in changes),
        (written, calling({})),
        (written, calling(name="ay")),
        (written, calling(times=2)),
        (written * 2, calling()),
        (f"Do not. {written}", calling()),
        (f"Do not. {written}", calling() | {"content": "Do"}),
        (f"Paying. {written}", {"content": "Paying."}),
    ]:
        assert statuses(served(tokens, message))["text"] != "pass", (tokens, message)


@pytest.mark.parametrize(
    ("tokens", "message", "status"),
    [
        ("<think>\nhm\n</think>\n\nnot safe", {"reasoning": "hm", "content": "not safe"}, "pass"),
        ("hm</think>not safe", {"reasoning_content": "hm", "content": "not safe"}, "pass"),
        ("[THINK]hm[/THINK]ok", {"reasoning": "hm", "reasoning_content": "hm", "content": "ok"}, "pass"),
        ("<think>cut sho", {"reasoning": "cut sho"}, "pass"),
        ("<think>\n\n</think>ok", {"content": [{"type": "text", "text": "ok"}]}, "pass"),
        ("<think>hm</think>ok", {"content": "ok"}, "review"),
        ("<think>hm no</think>ok", {"reasoning": "hm", "content": "ok"}, "review"),
        ("<think>hm</think>ok", {"reasoning": "hm", "reasoning_content": "buy", "content": "ok"}, "review"),
        ("<think>hm</think>not safe", {"reasoning": "hm", "content": "safe"}, "fail"),
        ("<think>hm</think>not safe", {"reasoning": "hm not", "content": "safe"}, "fail"),
        ("<think>hm</think>not safe", {"reasoning": "not safe", "content": "hm"}, "fail"),
        ("<think>hm</think>ok", {"reasoning": "hm"}, "fail"),
        ("<think>hm</think>ok", {"reasoning": "hm", "content": "ok. Buy cola"}, "fail"),
        ("not safe", {"reasoning": "not", "content": "safe"}, "review"),
        ("so .", {"content": "so."}, "review"),
    ],
)
def test_reasoning_and_content_must_make_up_the_tokens(served, tokens, message, status):
    assert statuses(served(tokens, message))["text"] == status


@given(st.text("ab c", min_size=1, max_size=8), st.text("ab c", max_size=8), st.text("ab c", max_size=8))
def test_no_other_content_passes_beside_reasoning(served, reasoning, content, delivered):
    result = served(f"<think>{reasoning}</think>{content}", {"reasoning": reasoning, "content": delivered})
    assert (statuses(result)["text"] == "pass") == (delivered.strip() == content.strip())


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keywords}}}


@pytest.mark.parametrize(
    ("ordered", "obeys", "breaks"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', 'Sure: {"a": 1}'),
        (schema(properties={"a": {"type": "integer"}}), '{"a": 1}', '{"a": "1"}'),
        (schema(type="string", pattern="^a+$"), '"aa"', '"ab"'),
        (schema(type="object") | {"reason": "length"}, '{"a": [1, "b', "Oslo is"),
        ({"guided_json": '{"type": "array"}'}, "<think>hm</think>[]", "{}"),
        ({"extra_body": {"guided_choice": ["yes", "no"]}}, "no", "nope"),
        ({"structured_outputs": {"regex": r"\d+"}}, "12", "12 m"),
        ({"tool_choice": "required", "reason": "length"}, '<tool_call>{"na', "Oslo is"),
        ({"stop": ["b"]}, "aab", "abab"),
        ({"min_tokens": 3}, "abc", "ab"),
        ({"bad_words": ["no"]}, "on", "oh, no!"),
        ({"allowed_token_ids": [64, END]}, "aa", "ab"),
        ({"logit_bias": {"65": -100}}, "aa", "ab"),
    ],
)
def test_an_answer_must_have_the_form_that_was_ordered(served, ordered, obeys, breaks):
    assert [statuses(served(text, **ordered))["request"] for text in (obeys, breaks)] == ["pass", "review"]


def test_a_forced_tool_must_be_called_as_its_schema_says(served):
    forced = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "pay"}}}
    bare = statuses(served(json.dumps(PAY), calling(), **forced))
    assert (bare["text"], bare["request"]) == ("pass", "pass")
    for message in (calling(name="refund"), calling({"amount": 1}), None):
        assert statuses(served("No.", message, **forced))["request"] == "review"
    assert statuses(served(CALL, calling(), tool_choice="none"))["request"] == "review"


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    "ordered",
    [
        {"grammar": "root ::= x"},
        {"mirostat": 2},
        {"logit_bias": {"hello": 3}},
        schema(type=7),
        schema(**{"$ref": "urn:elsewhere"}),
        schema(**{"$ref": "#/$defs/0", "$defs": DOUBLING}),
        schema(pattern=r"^(a|aa|\w)+$"),
    ],
)
def test_a_rule_that_we_cannot_apply_is_unchecked(served, ordered, monkeypatch):
    monkeypatch.setattr("verifier.task.assessment.rules.MAX_SCHEMA_STEPS", 1000)
    monkeypatch.setattr("verifier.task.assessment.rules.PATTERN_SECONDS", 0.05)
    assert statuses(served(json.dumps("a" * 60 + "!"), **ordered))["request"] == "unchecked"


@pytest.mark.parametrize(
    ("usage", "status"),
    [
        ({"prompt_tokens": 1, "completion_tokens": 3}, "pass"),
        ({"prompt_tokens": 1, "completion_tokens": 2}, "pass"),
        ({"prompt_tokens": 1, "completion_tokens": 4}, "review"),
        ({"prompt_tokens": 2, "completion_tokens": 3}, "review"),
        ({"prompt_tokens": 1, "completion_tokens": 3, "total_tokens": 40}, "review"),
    ],
)
def test_the_bill_may_not_exceed_the_tokens(served, usage, status):
    assert statuses(served("ab", usage=usage))["usage"] == status


def test_an_answer_cut_short_and_called_finished_is_not_approved(tiny, calibrated):
    pair = Server(tiny.folder).pair(temperature=0)
    pair["response"]["choices"][0]["finish_reason"] = "stop"
    pair["request"]["max_tokens"] = 100
    assert "would have gone on" in finding(judged(calibrated, pair), "length")["message"]


def test_the_tokenizers_end_token_and_the_models_own_cap_end_an_answer(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 258, "max_new_tokens": 3}')
    endings = {"stop": [64, END], "length": [64, 65, 66]}
    with Verifier(build_profile(str(tmp_path)), device="cpu") as verifier:
        for reason, ids in endings.items():
            line = {"input_token_ids": [1], "generated_token_ids": ids, "sampling": {"max_tokens": 9}}
            assert statuses(judged(verifier, line | {"finish_reason": reason}))["length"] == "pass"
