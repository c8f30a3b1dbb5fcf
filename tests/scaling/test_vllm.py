"""The vLLM engine, against a server that answers as vLLM does, from transformers' logits."""

import base64
import json
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from support.node import LONG, in_a_loop, rig
from support.tasks import made_up_task, run_verifier
from support.waiting import wait_until
from verifier import Verifier
from verifier.cli.app import app
from verifier.engine.factory import vllm_factory
from verifier.engine.interface import EngineConfig, Request, Sampling
from verifier.engine.remote import vllm
from verifier.engine.remote.listed import scores_from_rows
from verifier.errors import BadInput, EngineFault, InvalidEvidence
from verifier.node.doctor.examination import examine
from verifier.node.keys import Keyring
from verifier.node.startup import open_node
from verifier.task.folder import write_task

REQUEST = Request(np.arange(5, dtype=np.uint32), np.arange(40, 70, dtype=np.uint32), 8)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = (
            {"version": self.server.version} if self.path == "/version" else {"data": self.server.models}
        )
        self.answer(content, (503, "busy") if self.server.is_busy else None)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        ids, rows = request["prompt"], [None]
        with torch.no_grad():
            logprobs = self.server.model(torch.tensor([ids])).logits[0].float().log_softmax(1)
        for token, row in zip(ids[1:], logprobs, strict=False):
            listed = token, *row.topk(request["prompt_logprobs"]).indices.tolist()
            rows.append({str(id): {"logprob": float(row[id]), "decoded_token": "x"} for id in listed})
        self.answer({"choices": [{"prompt_logprobs": self.server.spoil(rows)}]}, self.server.refusal)

    def answer(self, content, refusal=None):
        if self.headers["authorization"] != self.server.key:
            refusal = 401, "no"
        status, body = refusal or (200, json.dumps(content))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tiny_profile, monkeypatch):
    monkeypatch.delenv(vllm.KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model = AutoModelForCausalLM.from_pretrained(tiny_profile.model_dir)
        server.models = [{"id": "alias", "root": tiny_profile.name, "max_model_len": 100}]
        server.spoil, server.refusal, server.key = list, None, None
        server.version, server.is_busy = "0.10.2", False
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def served(server, tiny_profile):
    with Verifier(tiny_profile, engine=vllm_factory(server.url, tiny_profile.name)) as verifier:
        yield verifier


def test_its_scores_are_our_own_engines(served, tiny_verifier):
    theirs, ours = (verifier.scorer.submit(REQUEST).result() for verifier in (served, tiny_verifier))
    np.testing.assert_allclose(theirs.logprob, ours.logprob, atol=1e-3)
    np.testing.assert_allclose(theirs.top_logprob, ours.top_logprob, atol=1e-3)
    assert (theirs.top_ids == ours.top_ids).all() and (theirs.rank == ours.rank).all()
    assert served.scorer.submit(replace(REQUEST, output=REQUEST.output[:0])).result().top_ids.shape == (0, 8)


def test_bench_times_the_server_and_compares_its_values(server, tiny_profile, tmp_path):
    tiny_profile.save(tmp_path)
    options = "--workload", "chat", "--no-transformers", "--repeats", "1", "--concurrency", "2", "--json"
    arguments = "bench", "--profile", str(tmp_path), "--device", "cpu", "--against", server.url, *options
    report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert report["rows"][0]["vllm"] > 0 and report["against"]["version"] == "0.10.2"
    assert report["against"]["mean_difference"] < 0.05 and report["against"]["top_k_overlap"] > 0.9


def test_the_emitted_token_wins_a_tie_and_then_the_lowest_id():
    row = {id: {"logprob": x} for id, x in {"9": -2.0, "7": -1.0, "3": -2.0, "5": -2.0}.items()}
    scores = scores_from_rows([row, row | {"8": {"logprob": -9999.0}}], Request(None, np.uint32([9, 8]), 3))
    assert (scores.top_ids.tolist(), scores.rank.tolist()) == ([[7, 9, 3], [7, 3, 5]], [2, 0])


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1.0), Sampling(0.5, 3, 0.9)], ids=str)
def test_draws_from_a_list_never_make_a_token_look_less_likely(served, tiny_verifier, sampling):
    request = replace(REQUEST, sampling=sampling)
    theirs, ours = (verifier.scorer.submit(request).result().draws for verifier in (served, tiny_verifier))
    np.testing.assert_allclose(theirs.gap, ours.gap, atol=1e-3)
    assert (theirs.mass_above <= ours.mass_above + 1e-3).all() and (
        theirs.count_above <= ours.count_above
    ).all()
    assert (theirs.top_k_mass <= ours.top_k_mass + 1e-3).all()


@pytest.mark.parametrize("sampling", [Sampling(1.2), Sampling(presence_penalty=1)], ids=str)
def test_draws_that_a_list_cannot_bound_are_left_out(served, sampling):
    assert served.scorer.submit(replace(REQUEST, sampling=sampling)).result().draws is None


def test_a_task_beyond_the_servers_length_is_our_fault_and_not_the_workers(served, server, tiny_verifier):
    assert (served.scorer.info.longest_task, served.scorer.info.context_length) == (99, 2048)
    server.refusal = 400, "This model's maximum context length is 100 tokens. Your prompt: SECRET"
    with pytest.raises(EngineFault, match="--max-model-len") as caught:
        served.verify(made_up_task(tiny_verifier, generated_ids=[40] * 200))
    assert "SECRET" not in str(caught.value)


def each_entry(change):
    return lambda rows: [
        row and {id: {"logprob": change(x["logprob"])} for id, x in row.items()} for row in rows
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rows: rows[:-1], "scored 34 tokens of 35"),
        (lambda rows: None, "no whole prompt_logprobs"),
        (lambda rows: [*rows[:-1], {"69": {"logprob": -1.0}}], "no whole prompt_logprobs"),
        (each_entry(lambda x: float("nan")), "NaN"),
        (each_entry(lambda x: x + 10), "not logprobs"),
        (lambda rows: "x" * (2 << 20), "longer answer"),
    ],
)
def test_a_spoilt_answer_is_a_fault_and_never_a_value(served, server, spoil, cause):
    server.spoil = spoil
    with pytest.raises(EngineFault, match=cause):
        served.scorer.submit(REQUEST).result()


@pytest.mark.parametrize("changes", [{"root": "another/model"}, {"parent": "base"}])
def test_a_server_of_another_model_is_refused(served, server, changes):
    server.models[0] |= changes
    with pytest.raises(BadInput, match="--served-model-name"):
        _ = served.scorer


def test_the_key_comes_from_the_environment(served, server, monkeypatch):
    server.key = "Bearer sesame"
    with pytest.raises(BadInput, match="VLLM_API_KEY"):
        _ = served.scorer
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert served.scorer.info.stack == {"decoder": "vllm", "vllm": "0.10.2"}


def test_a_password_in_the_url_reaches_the_server_and_no_log(server, tiny_profile, caplog):
    caplog.set_level("INFO")
    server.key = "Basic " + base64.b64encode(b"me:open@sesame").decode()
    client = vllm.VllmClient(
        vllm.VllmServer(server.url.replace("//", "//me:open%40sesame@"), tiny_profile.name)
    )
    with closing(client):
        assert client.served() == ("alias", 100)
    assert "/v1/models" in caplog.text and "sesame" not in caplog.text


def test_a_node_is_not_ready_while_its_server_serves_something_else(server, tiny_profile, caplog):
    caplog.set_level("INFO", "verifier")  # as a node's log is
    engine = vllm_factory(server.url, tiny_profile.name, supervised=True)(
        EngineConfig(tiny_profile.model_dir)
    )
    try:
        assert engine.wait_ready() and engine.tokens_per_second > 0
        server.models = []
        wait_until(lambda: not engine.ready)
        assert "HTTP Request" not in caplog.text
    finally:
        engine.close()


def test_a_server_too_busy_for_a_health_check_stops_new_hands_and_no_request(server, tiny_profile):
    build = vllm_factory(server.url, tiny_profile.name, supervised=True)
    with closing(build(EngineConfig(tiny_profile.model_dir))) as engine:
        assert engine.wait_ready()
        may_answer = threading.Event()
        server.spoil, server.is_busy = lambda rows: may_answer.wait(60) and rows, True
        scores = engine.submit(REQUEST)
        wait_until(lambda: not engine.ready)
        may_answer.set()
        assert (len(scores.result().logprob), engine.restarts) == (len(REQUEST.output), 0)
        server.version, server.is_busy = "0.11.0", False  # the receipt must name the one that scored
        wait_until(lambda: engine.ready and engine.info.stack["vllm"] == "0.11.0")


def test_run_task_needs_no_weights_but_still_checks_the_tokenizer(
    server, tiny_profile, tiny_verifier, tmp_path
):
    folder = shutil.copytree(tiny_profile.model_dir, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    write_task(tmp_path / "task", made_up_task(tiny_verifier), tiny_profile)
    ran = run_verifier("run-task", tmp_path / "task", "--model", folder, "--engine-url", server.url, "--json")
    assert json.loads(ran.stdout)["stack"]["decoder"] == "vllm"
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InvalidEvidence, match="tokenizer"):
        _ = Verifier(
            tiny_profile, model_dir=folder, engine=vllm_factory(server.url, tiny_profile.name)
        ).folder


@in_a_loop
async def test_a_node_serves_a_duty_through_the_server_with_no_weights_of_its_own(
    server, tiny_verifier, tmp_path
):
    server.models[0]["max_model_len"] = 2048
    folder = shutil.copytree(
        tiny_verifier.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    async with rig(
        tiny_verifier, tmp_path, more=f'[engine]\nkind = "vllm"\nurl = "{server.url}"', start=False, **LONG
    ) as r:
        served = r.settings.profiles[0].model_copy(update={"model_dir": folder})
        settings = r.settings.model_copy(update={"profiles": [served]})
        rows = {row.id: row.status for row in await examine(settings, Keyring(r.keys))}
        assert (rows["model"], rows["device"], "FAIL" in rows.values()) == ("PASS", "SKIPPED", False)
        async with open_node(settings, Keyring(r.keys)) as node:
            await node.services.models.load(served.key)
            await r.net.selected(task_id := r.assign())
            record = await node.serve_one(task_id)
    assert (record.outcome, record.verdict, record.stack != tiny_verifier.scorer.info.stack) == (
        "revealed",
        "PASS",
        True,
    )
