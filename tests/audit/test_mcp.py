import asyncio
import json
import os
import sys

import pytest

from verifier.node.journal.record import DutyRecord, Step
from verifier.node.journal.store import Journal

mcp = pytest.importorskip("mcp", reason="needs the mcp extra")

TASK_ID = "ab" * 32


@pytest.fixture
def config(signed, tmp_path):
    (tmp_path / "state").mkdir()
    with Journal(tmp_path / "state") as journal:
        journal.put(DutyRecord(TASK_ID, 1, Step.SELECTED, commit_deadline=30), height=10)
    file = tmp_path / "verifier.toml"
    file.write_text(
        f'operator = "{signed.receipt.verifier_address}"\n[chain]\nid = "x"\nendpoints = ["http://unused.invalid"]'
    )
    return file


def test_a_real_client_calls_each_tool_over_stdio(bench, signed, config, tmp_path):
    transcript = {
        "id": "one",
        "input_token_ids": [1, 2],
        "generated_token_ids": [3, 4],
        "logprobs": [-90, -90],
    }
    (tmp_path / "many.jsonl").write_text(f"{json.dumps(transcript)}\n" * 3)
    (tmp_path / "model").symlink_to(bench.folder / "model")
    arguments = "-m", "verifier", "mcp", "--config", config, "--profile", bench.folder / "profile"
    arguments += "--model", tmp_path / "model", "--device", "cpu"
    server = mcp.StdioServerParameters(
        command=sys.executable, args=list(map(str, arguments)), env=dict(os.environ)
    )

    async def session():
        async with mcp.Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return result.content[0].text if result.is_error else result.structured_content

            tools = (await client.list_tools()).tools
            assert {tool.name for tool in tools if tool.annotations.read_only_hint} == {
                *("check", "audit", "trace", "status")
            }

            dossier = await call("audit", target=str(signed.folder), task=str(signed.task_dir), strict=True)
            assert (dossier["ok"], dossier["text"]) == (True, None)
            shown = await call("audit", target=str(signed.folder), show_text=True)
            assert "".join(shown["text"]["output_tokens"]) == "A private answer."
            assert "cannot read" in await call("audit", target=str(tmp_path / "absent"))

            traced = await call("trace", receipt=str(signed.folder), limit=3)
            assert len(traced["positions"]) == 3
            assert "token_id" not in json.dumps(traced)
            assert "only with the text" in await call("trace", receipt=str(signed.folder), top_k=True)
            shown = await call("trace", receipt=str(signed.folder), positions=[0], show_text=True)
            assert shown["positions"][0]["text"] == "A"

            status = await call("status", task_id="abab")
            assert (status["task_id"], status["next_deadline"]["blocks_left"]) == (TASK_ID, 20)

            (result,) = (await call("check", transcript=transcript))["results"]
            assert result["id"] == "one"
            assert result["decision"] != "approved"
            assert any((finding["statistic"] or 0) > 50 for finding in result["findings"])
            (tmp_path / "model").unlink()  # the calls below work only because the model stays loaded
            several = await call("check", transcripts=[transcript, {"id": "bad"}])
            assert (several["totals"]["checked"], several["totals"]["bad_lines"]) == (1, 1)
            many = await call("check", file=str(tmp_path / "many.jsonl"), limit=2)
            assert (len(many["results"]), many["left_out"], many["totals"]["checked"]) == (2, 1, 3)
            assert next(iter(many)) == "summary" and many["summary"][0]["conclusion"] == "not_enough_evidence"
            crowd = await call(
                "check", transcripts=[transcript | {"worker": n} for n in range(200)], limit=1000
            )
            assert len(json.dumps(crowd)) <= 40_000 and crowd["providers_left_out"] == 190
            assert len(crowd["results"]) + crowd["left_out"] == 200
            assert "exactly one" in await call("check")

    asyncio.run(session())


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "verifier.mcp_server", raising=False)
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)
    ran = command("mcp")
    assert (ran.code, "[mcp]" in ran.err) == (2, True)
