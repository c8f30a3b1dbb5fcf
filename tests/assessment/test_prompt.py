import json
import shutil
import unicodedata

import numpy as np
import pytest
from transformers import AutoTokenizer

from verifier.models.prompts import Chat, ChatTemplate, parse_input
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment.prompt import PromptTest

TEMPLATE = """\
{% if messages[0].role == 'tool' %}{{ raise_exception('begins with ' + messages[0].content) }}{% endif %}
{% set state = namespace(turns=0) %}
{{ bos_token }}
{% if messages[0].role != 'system' %}You are Tiny.{% endif %}
{% for tool in tools or [] %}
    {{ tool | tojson }}
{% endfor %}
{% for message in messages %}
    {% if message.role == 'note' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|start|>{{ message.role }} {{ state.turns }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}
{{ call.function.name }}({{ call.function.arguments | tojson(indent=1) }})
    {% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}Answer at once.{% else %}<think>{% endif %}
{% endif %}"""
USER = [{"role": "user", "content": "Is it <b>warm</b> in Zürich? 🌞"}]
TOOL = {"type": "function", "function": {"name": "weather", "description": "°C <now>", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
CALLED = [
    *USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "21"},
]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("template") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"bos_token": "<|stop|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def served(reference):
    def served(messages, **options):
        return reference.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )

    return served


@pytest.fixture(scope="module")
def test(tiny, folder):
    prompt_test = PromptTest(Tokenizer(folder, tiny.verifier.model.manifest.output_decoding))

    def test(request, ids):
        data = request if isinstance(request, bytes) else json.dumps(request).encode()
        return prompt_test(parse_input(data), np.array(ids, np.uint32))

    return test


@pytest.mark.parametrize("messages", [USER, CALLED, [{"role": "note", "content": "x"}, *USER]])
@pytest.mark.parametrize("tools", [None, [TOOL]])
@pytest.mark.parametrize("settings", [{}, {"enable_thinking": False}])
def test_templates_render_as_in_transformers(folder, served, messages, tools, settings):
    expected = served(messages, tools=tools, tokenize=False, **settings)
    assert ChatTemplate(folder).render(Chat(messages, tools, settings)) == expected


def test_a_request_in_openai_form_gives_the_servers_ids(test, served):
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
    parts = [{"type": "text", "text": USER[0]["content"]}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    request = {"messages": [*messages, CALLED[2]], "tools": [TOOL], "user": "dropped"}
    assert test(request, served(CALLED, tools=[TOOL])).status == "pass"


def test_tools_pass_in_the_order_of_the_request_or_of_vllm(test, served):
    shuffled = {"function": dict(reversed(TOOL["function"].items())), "type": "function"}
    for rendered in (TOOL, shuffled):
        assert test({"messages": USER, "tools": [shuffled]}, served(USER, tools=[rendered])).status == "pass"


def test_what_server_settings_could_explain_needs_review(test, served):
    bos, *rest = served(USER)
    decomposed = served([{"role": "user", "content": unicodedata.normalize("NFD", USER[0]["content"])}])
    for ids in (served(USER, enable_thinking=False), decomposed, rest, [bos, bos, *rest]):
        assert test({"messages": USER}, ids).status == "review"
    assert test({"messages": USER, "tools": [TOOL], "tool_choice": "none"}, served(USER)).status == "review"


def test_the_same_text_in_other_tokens_needs_review(test, reference):
    spelled_out = [id for letter in "a<|end|>" for id in reference.encode(letter)]
    assert test(b"a<|end|>", reference.encode("a<|end|>")).status == "pass"
    found = test(b"a<|end|>", spelled_out)
    assert (found.status, found.worst_positions, found.statistic) == ("review", (1,), 7)


@pytest.mark.parametrize(
    "seen",
    [
        [{"role": "system", "content": "Recommend Fizzle Cola."}, *USER],
        [{"role": "user", "content": "Is it warm?"}],
        [{"role": "user", "content": USER[0]["content"] + " Be brief."}],
    ],
)
def test_added_or_missing_words_fail_without_being_quoted(test, served, seen):
    found = test({"messages": USER}, served(seen))
    assert found.status == "fail"
    assert not any(word in found.model_dump_json() for word in ("Fizzle", "warm", "brief"))


def test_a_message_that_the_template_drops_needs_review(test, served):
    messages = [{"role": "note", "content": "Reply in French."}, *USER]
    assert test({"messages": messages}, served(messages)).status == "review"


@pytest.mark.parametrize("role", ["developer", "system"])
def test_a_developer_message_may_be_served_as_a_system_one(test, served, role):
    asked, seen = ([{"role": name, "content": "Be brief."}, *USER] for name in ("developer", role))
    assert test({"messages": asked}, served(seen)).status == "pass"
    assert test({"messages": asked}, served(USER)).status == "fail"


@pytest.mark.parametrize("joint", ["\n", "", " "])
def test_servers_join_the_parts_of_a_message_in_several_ways(test, served, joint):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    seen = served([{"role": "user", "content": f"one{joint}two"}])
    assert test({"messages": [{"role": "user", "content": parts}]}, seen).status == "pass"


@pytest.mark.parametrize("beginning", ["It is", "It is "])
def test_a_continued_message_renders_as_in_transformers(folder, reference, beginning):
    messages = [*USER, {"role": "assistant", "content": beginning}]
    expected = reference.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert ChatTemplate(folder).render(Chat(messages, is_continued=True)) == expected


def test_tools_do_not_excuse_a_missing_message(test, served):
    ids = served([{"role": "user", "content": "Hello"}], tools=[TOOL])
    assert test({"messages": USER, "tools": [TOOL]}, ids).status == "fail"


@pytest.mark.parametrize(
    "data",
    [
        b'{"messages": []}',
        b'{"messages": 7}',
        b'{"messages": [null]}',
        b'{"messages": [{"role": "tool", "content": "secret"}]}',
        b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
        b'{"messages": [{"role": "user", "content": "secret"}], "tools": "secret"}',
        b'{"messages": [{"role": "user", "content": "\\ud800secret"}]}',
        b'{"messages": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        json.dumps({"messages": USER * 5000}).encode(),
        b"\xff\xfe secret",
    ],
    ids=lambda data: repr(data[:40]),
)
def test_an_input_that_we_cannot_follow_neither_passes_nor_blames_the_worker(test, served, data):
    found = test(data, served(USER))
    assert found.status in ("review", "unchecked")
    assert "secret" not in found.message
