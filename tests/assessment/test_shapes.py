"""One honest answer is judged alike in every shape that people keep it in."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import NOT_GIVEN
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.assessment import checked, judged, statuses, without
from support.server import LETTERS_ONLY, Server
from verifier import Verifier
from verifier.devnet.tiny import write_tiny_model
from verifier.errors import BadInput
from verifier.models.build import build_profile


@pytest.fixture(scope="module")
def pair(tiny):
    return Server(tiny.folder, shape="llama.cpp").pair(temperature=0, logit_bias=LETTERS_ONLY, max_tokens=20)


def chunks_of(response):
    (choice,) = response["choices"]
    pieces = [
        {"delta": {"content": row["token"]}, "logprobs": {"content": [row]}}
        for row in choice["logprobs"]["content"]
    ]
    pieces = [
        {"delta": {"role": "assistant"}},
        *pieces,
        {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]
    chunks = [without(response, "usage") | {"choices": [piece | {"index": 0}]} for piece in pieces]
    return [*chunks, response | {"choices": []}]


def native(request, response):
    (choice,), usage = response["choices"], response["usage"]
    answer = {
        "content": choice["message"]["content"],
        "completion_probabilities": choice["logprobs"]["content"],
    }
    answer |= {"tokens_evaluated": usage["prompt_tokens"], "tokens_predicted": usage["completion_tokens"]}
    prompt = "<|start|>user\nhello<|end|><|start|>assistant\n"
    request = {"prompt": prompt, "n_predict": 20, "logit_bias": request["logit_bias"]}
    return [
        {
            "request": request,
            "response": answer | {"stop_type": "limit", "generation_settings": {"temperature": 0}},
        }
    ]


SHAPES = {
    "objects": lambda q, r: [({**q, "stop": NOT_GIVEN}, ChatCompletion.construct(**r))],
    "streamed objects": lambda q, r: [
        (q, (ChatCompletionChunk.construct(**chunk) for chunk in chunks_of(r)))
    ],
    "chunks": lambda q, r: [{"request": q, "response": chunks_of(r)}],
    "events": lambda q, r: [
        {
            "request": q,
            "response": "".join(f"data: {json.dumps(x)}\r\n\r\n" for x in chunks_of(r)) + "data: [DONE]",
        }
    ],
    "strings": lambda q, r: [{"request": json.dumps(q), "response": json.dumps(r)}],
    "flat": lambda q, r: [q | {"response": r}],
    "batch": lambda q, r: [
        {"custom_id": "a", "body": q},
        {"custom_id": "a", "response": {"body": r}, "error": None},
    ],
    "batch, output first": lambda q, r: [
        {"custom_id": "a", "response": {"body": r}},
        {"custom_id": "a", "body": q},
    ],
    "native": native,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_figures(calibrated, pair, shape):
    expected = judged(calibrated, pair)
    found = calibrated.check(SHAPES[shape](pair["request"], pair["response"]))
    (result,) = found.results
    assert (found.decision, result["verdict"], result["summary"]) == ("approved", "PASS", expected["summary"])


def test_messages_and_text_alone_are_judged_as_far_as_they_go(calibrated, pair):
    request, text = pair["request"], pair["response"]["choices"][0]["message"]["content"]
    sampling = {"sampling": without(request, "messages"), "finish_reason": "length"}
    for line in (
        {"messages": request["messages"], "text": text},
        {"messages": request["messages"], "response": text},
        {"messages": [*request["messages"], {"role": "assistant", "content": text}]},
    ):
        assert [judged(calibrated, line | sampling)[key] for key in ("decision", "grade")] == [
            "needs_review",
            "E2",
        ]


def test_a_stream_that_held_tokens_back_for_a_stop_string_is_not_rejected(calibrated, pair):
    """As llama.cpp sends it: the two tokens that begin the stop string have no entries."""
    (choice,) = (response := copy.deepcopy(pair["response"]))["choices"]
    text, rows = choice["message"]["content"], choice["logprobs"]["content"]
    choice["logprobs"]["content"] = [*rows[:17], rows[19] | {"token": ""}]
    choice["finish_reason"], request = "stop", pair["request"] | {"stop": text[17:]}
    assert (
        statuses(judged(calibrated, {"request": request, "response": chunks_of(response)}))["text"] == "pass"
    )


def test_a_server_may_continue_the_assistants_last_message_unasked_and_echo_it(calibrated, pair):
    (choice,) = (response := copy.deepcopy(pair["response"]))["choices"]
    del choice["logprobs"]["content"][:4]
    response["usage"] = {"prompt_tokens": response["usage"]["prompt_tokens"] + 4, "completion_tokens": 16}
    begun = {"role": "assistant", "content": choice["message"]["content"][:4]}
    request = pair["request"] | {"messages": [*pair["request"]["messages"], begun], "max_tokens": 16}
    assert judged(calibrated, {"request": request, "response": response})["decision"] == "approved"


def test_each_choice_is_judged_and_the_bill_is_for_all(tiny, calibrated):
    first, second = (Server(tiny.folder, noise=n).pair(seed=n, temperature=1, n=2) for n in (0, 1))
    response = first["response"]
    response["choices"].append(second["response"]["choices"][0] | {"index": 1})
    response["usage"]["completion_tokens"] += second["response"]["usage"]["completion_tokens"]
    results, _ = checked(calibrated, first)
    assert [(r["choice"], r["decision"], statuses(r)["usage"]) for r in results] == [
        *((0, "approved", "pass"), (1, "rejected", "pass"))
    ]


def sentencepiece_model(folder):
    """The tiny model, under a vocabulary in which most words come with and without their space."""
    write_tiny_model(folder)
    words = [a + b for a in "bcdfghjklmnpqrstvwxyz" for b in "aeiou"]
    pieces = dict.fromkeys(["\u2581", "<0x0A>", *"helousratin", *words, *(f"\u2581{word}" for word in words)])
    pieces = [*pieces, *(f"x{n}" for n in range(256 - len(pieces)))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = (
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|stop|>"])
    tokenizer.add_tokens([f"y{n}" for n in range(61)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def test_sentencepiece_tokens_are_recognised_however_they_are_named(tmp_path):
    tokenizer = sentencepiece_model(tmp_path)
    names = {
        "piece": tokenizer.id_to_token,
        "stripped": lambda id: tokenizer.decode([id]),
        "spaced": lambda id: tokenizer.decode([2, id])[1:],
    }
    with Verifier(build_profile(str(tmp_path), top_k=8), device="cpu") as verifier:
        for name in names.values():
            pair = Server(tmp_path, shape="llama.cpp").pair(temperature=0)
            for row in pair["response"]["choices"][0]["logprobs"]["content"]:
                for entry in (row, *row["top_logprobs"]):
                    entry["token"] = name(entry.pop("id"))
            assert judged(verifier, pair)["decision"] == "approved", name


@pytest.mark.parametrize(
    "write",
    [
        lambda lines: json.dumps(lines),
        lambda lines: "\ufeff\n" + json.dumps(lines, indent=2).replace("\n", "\r\n"),
        lambda lines: "\n".join(json.dumps(line, indent=1) for line in lines),
        lambda lines: "[\n" + ",\n".join(map(json.dumps, lines)) + "\n]",
    ],
)
def test_an_array_or_indented_json_is_read(calibrated, pair, tmp_path, write):
    (tmp_path / "log.json").write_text(write([pair, pair | {"id": "second"}]), newline="")
    results = calibrated.check(tmp_path / "log.json").results
    assert [(result["line"], result["decision"]) for result in results] == [(1, "approved"), (2, "approved")]


@pytest.mark.parametrize("first", ['{"request": {', "[12:00] started"])
def test_a_broken_first_line_loses_no_other(calibrated, pair, tmp_path, first):
    (tmp_path / "log").write_text(f"{first}\n{json.dumps(pair)}\n")
    assert [result["decision"] for result in calibrated.check(tmp_path / "log").results] == [None, "approved"]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda pair: json.dumps(pair["response"]).encode(), "without its request"),
        (lambda pair: json.dumps(pair["request"]).encode(), "without its answer"),
        (lambda pair: b'{"custom_id": "a", "response": {"body": {}}}', "batch's input file"),
        (lambda pair: b'{"custom_id": "a", "body": {"prompt": "a"}}', "batch's output file"),
        (lambda pair: json.dumps(pair | {"response": {"error": "busy"}}).encode(), "is an error"),
        (lambda pair: json.dumps(pair).encode("utf-16"), "not UTF-8"),
        (lambda pair: b"prompt,answer", "not one whole JSON object"),
        (lambda pair: b"[" * 5000, "not one whole JSON object"),
        (lambda pair: b"```json", "Markdown fence"),
        (lambda pair: b"", "no transcripts"),
    ],
)
def test_a_file_with_nothing_to_judge_gets_one_message(calibrated, pair, tmp_path, write, cause):
    (tmp_path / "log").write_bytes((write(pair) + b"\n") * 30)
    with pytest.raises(BadInput, match=cause) as raised:
        calibrated.check(tmp_path / "log")
    assert len(str(raised.value)) < 400


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value)))[
            : 2 if isinstance(value, list) else 12
        ]:
            yield from places(value[key], (*path, key))


ODD = [None, True, -1, 0, 2**40, 1e308, float("nan"), "", "\ufffd", "\ud800", [], [[]], [None], {}, {"a": []}]
OPTIONS = (
    "echo n stop seed tools tool_choice logit_bias prompt truncate_prompt_tokens continue_final_message "
)
OPTIONS += "response_format min_tokens best_of repeat_last_n bad_words allowed_token_ids chat_template_kwargs"


@pytest.mark.parametrize("shape", ["chunks", "flat", "native"])
@given(data=st.data())
def test_no_value_in_any_place_stops_the_run(calibrated, pair, shape, data):
    request = pair["request"] | {"logit_bias": {"70": 1}}
    request |= data.draw(st.dictionaries(st.sampled_from(OPTIONS.split()), st.sampled_from(ODD), max_size=2))
    (line,) = copy.deepcopy(SHAPES[shape](request, pair["response"]))
    *parents, last = data.draw(st.sampled_from(list(places(line))[1:]))
    holder = line
    for key in parents:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from(ODD))
    results, totals = checked(calibrated, line)
    assert totals["checked"] + totals["bad_lines"] == len(results) == 1
