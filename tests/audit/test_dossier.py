import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from support.audits import PROMPT, noisy
from verifier.task.assessment.record import Assessment, Finding

MARKUP = (
    "</div></pre><script>document.title='ran'</script><img src=x onerror=alert(1)> &amp; \"é😀\"\n"
    "````\n# Heading\n[link](x:y) | *a* _b_ \x1b]0;title\x07\x1b[31m\u202e"
)
AS_SHOWN = MARKUP.replace("\x1b", r"\x1b").replace("\x07", r"\x07").replace("\u202e", r"\u202e")
HEADINGS = [
    *("Verdict", "Timeline", "Checks", "Metrics against their bounds", "Difference by position"),
    *("Assessment", "What this proves", "What this does not prove"),
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []  # [tag, attributes, the text that follows the tag]
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), ""])
        self.open = True

    def handle_endtag(self, tag):
        self.open = False

    def handle_data(self, data):
        if self.elements and self.open:
            self.elements[-1][2] += data

    def texts(self, tag):
        return [text for name, _, text in self.elements if name == tag]

    @property
    def tokens(self):
        return [(found["class"], text) for tag, found, text in self.elements if "title" in found]


@pytest.fixture(scope="module")
def hostile(bench):
    """Markup in the output, and in every string of the receipt that nothing binds."""

    def one_spike(worker):
        values = noisy(worker, 1000)
        values.logprob_fp[5] -= 9_000_000
        return values

    case = bench.case(MARKUP, ours=one_spike)
    receipt = case.receipt.replace(
        stack={MARKUP: MARKUP},
        timeline=(case.receipt.timeline[0].replace(step=MARKUP),),
        assessment=Assessment.of([Finding(id=MARKUP, status="review", message=MARKUP)]),
    )
    case.save(case.folder, receipt)
    return case


def write(command, case, out, *flags):
    assert command("audit", case.folder, "--task", case.task_dir, "--out", out, *flags).code == 0
    return out.read_text()


def test_markup_stays_text_in_chromium(hostile, command, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    write(command, hostile, tmp_path / "d.html", "--show-text")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split()  # noqa: SIM905
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'chromium'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    arguments = [chromium, *flags, "--dump-dom", (tmp_path / "d.html").as_uri()]
    page = Page(subprocess.run(arguments, capture_output=True, check=True, timeout=240).stdout.decode())
    assert page.texts("h2") == HEADINGS
    assert page.texts("title")[0].startswith("Audit of Task")
    assert not {"script", "img", "a", "link"} & {tag for tag, *_ in page.elements}
    assert "".join(text for _, text in page.tokens) == AS_SHOWN
    assert [position for position, (shade, _) in enumerate(page.tokens) if shade != "s0"] == [5]
    assert len(page.texts("rect")) == len(hostile.ours)


def test_markup_stays_text_in_markdown(hostile, command, tmp_path):
    text = write(command, hostile, tmp_path / "d.md", "--show-text")
    page = Page(MarkdownIt("commonmark").enable("table").render(text))
    assert (page.texts("h2"), len(page.texts("h1"))) == (HEADINGS, 1)
    assert not {"script", "img", "a", "em"} & {tag for tag, *_ in page.elements}
    assert page.texts("code") == [PROMPT + "\n", AS_SHOWN + "\n"]
    assert page.texts("td").count(" ".join(AS_SHOWN.split())) == 3


@pytest.mark.parametrize("name", ["d.html", "d.md"])
def test_text_and_ids_appear_only_on_request(signed, command, tmp_path, name):
    page, twin = write(command, signed, tmp_path / name), json.loads((tmp_path / "d.json").read_text())
    assert twin["text"] is None
    assert (twin["format"], twin["version"], len(twin["abs_diff_fp"])) == ("verifier-dossier", 2, 17)
    assert all(check["id"] in page for check in twin["checks"])
    assert not any(text for _, text in Page(page).tokens)
    assert "secret" not in page
    assert "private answer" not in page
    assert PROMPT in write(command, signed, tmp_path / name, "--show-text")
    assert (
        "".join(json.loads((tmp_path / "d.json").read_text())["text"]["output_tokens"]) == "A private answer."
    )
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_long_output_keeps_its_one_spike_in_the_plot(bench, command, tmp_path):
    def one_spike(worker):
        values = noisy(worker, 0)
        values.logprob_fp[1234] += 9_000_000
        return values

    page = Page(write(command, bench.case("x" * 2000, ours=one_spike), tmp_path / "d.html"))
    bars = [found["class"] for tag, found, _ in page.elements if tag == "rect"]
    assert len(bars) <= 340
    assert [bar for bar in bars if bar != "s0"] == ["s4"]


def test_a_failed_audit_does_not_show_its_verdict_as_fact(signed, command, tmp_path):
    folder = signed.save(tmp_path, signed.receipt.replace(salt=b"s" * 32))
    assert command("audit", folder, "--out", tmp_path / "d.html").code == 1
    assert '<div class="verdict">Audit failed' in (tmp_path / "d.html").read_text()
    assert json.loads((tmp_path / "d.json").read_text())["proves"] == []


@pytest.mark.parametrize("flags", [("receipt.md",), ("receipt.json", "--open", 0), ("values.safetensors",)])
def test_out_never_replaces_the_receipt(signed, command, tmp_path, flags):
    before = {path: path.read_bytes() for path in signed.save(tmp_path).iterdir()}
    assert command("audit", tmp_path, "--out", tmp_path / flags[0], *flags[1:]).code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_terminal_escapes_stay_text_in_trace(hostile, command):
    out = command("trace", hostile.folder, "--task", hostile.task_dir, "--limit", 0, "--top-k").out
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", out)
    assert r"\x1b]0;" in out


def test_trace_puts_uncompared_and_then_worst_positions_first(signed, command):
    rows = json.loads(command("trace", signed.folder, "--json").out)["positions"]
    blank = (~signed.ours.finite).nonzero()[0].tolist()
    differences = abs(signed.ours.logprob_fp - signed.worker.logprob_fp)[signed.ours.finite].tolist()
    assert [row["position"] for row in rows[: len(blank)]] == blank
    assert [row["abs_diff_fp"] for row in rows[len(blank) :]] == sorted(differences, reverse=True)
    assert "top" not in rows[-1]["worker"]


def test_trace_gives_top_k_on_request_and_can_leave_tokens_out(hostile, command):
    arguments = "trace", hostile.folder, "--task", hostile.task_dir, "--json", "--position", 5
    (row,) = json.loads(command(*arguments, "--top-k").out)["positions"]
    assert (row["text"], row["before"]) == (">", "</div")
    assert [entry["token_id"] for entry in row["verifier"]["top"]] == hostile.ours.top_ids[5].tolist()
    assert not re.search("token_id|text|before", command(*arguments, "--no-text").out)
