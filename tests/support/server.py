"""Inference servers of our own over the tiny model: their samplers, their response shapes, and HTTP."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

END_IDS = 257, 258
# Leaves lower-case letters and the space, so that the text says what the tokens were.
LETTERS_ONLY = {str(id): -100 for id in range(320) if not (64 <= id < 90 or id == 220)}


@cache
def _model(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def _log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def _truncated(logits, settings):
    ranked = np.sort(logits)[::-1]
    logits = np.where(logits >= ranked[max(settings.get("top_k", 0), 0) - 1], logits, -np.inf)
    mass = np.exp(_log_softmax(logits))
    above = np.array([mass[mass > x].sum() for x in mass])
    is_kept = (above < settings.get("top_p", 1)) & (mass >= settings.get("min_p", 0) * mass.max())
    return np.where(is_kept, logits, -np.inf)


@dataclass
class Server:
    """Honest, unless `noise` stands for other weights or `ignores` names settings."""

    folder: object
    shape: str = "vllm"  # or llama.cpp, openai, text
    penalises: str = "vllm"  # or sglang, llama.cpp, which also truncates before temperature
    reports: str = "raw"  # or tempered, truncated
    defaults: dict | None = None
    ignores: tuple = ()
    noise: float = 0.0
    forges: bool = False  # it reports the true model's logprobs

    def _penalised(self, logits, prompt, output, settings):
        x = logits.copy()
        for id, bias in settings.get("logit_bias", {}).items():
            x[int(id)] += bias
        counted = (prompt + output)[-64:] if self.penalises == "llama.cpp" else output
        seen = list({*counted, *(prompt if self.penalises == "vllm" else ())})
        penalty = settings.get("repetition_penalty", 1)
        x[seen] = np.where(x[seen] > 0, x[seen] / penalty, x[seen] * penalty)
        counts = np.bincount(np.array(counted, int), minlength=len(x))
        x -= settings.get("frequency_penalty", 0) * counts + settings.get("presence_penalty", 0) * (
            counts > 0
        )
        return x

    def _generate(self, prompt, settings, random):
        import torch

        output, rows, temperature = [], [], settings["temperature"]
        while len(output) < settings["max_tokens"] and not set(output[-1:]) & set(END_IDS):
            with torch.no_grad():
                true = _model(self.folder)[0](torch.tensor([prompt + output])).logits[0, -1].double().numpy()
            raw = true + random.normal(0, self.noise, len(true))
            x = self._penalised(raw, prompt, output, settings)
            tempered = x / (temperature or 1)
            cuts_first = self.penalises == "llama.cpp"
            kept = (
                _truncated(x, settings) / (temperature or 1) if cuts_first else _truncated(tempered, settings)
            )
            output.append(int((kept + bool(temperature) * random.gumbel(size=len(x))).argmax()))
            shown = {"raw": true if self.forges else raw, "tempered": tempered, "truncated": kept}
            rows.append(_log_softmax(shown[self.reports]))
        return output, rows

    def _entry(self, id, logprob, text=None):
        tokenizer = _model(self.folder)[1]
        entry = {"token": tokenizer.decode([id]), "logprob": max(float(logprob), -9999.0)}
        if self.shape == "vllm":
            return entry | {"token": f"token_id:{id}"}
        return entry | ({"id": id} if self.shape == "llama.cpp" else {})

    def answer(self, request, seed=0):
        tokenizer = _model(self.folder)[1]
        settings = {"temperature": 1.0, "max_tokens": request.get("max_completion_tokens")} | (
            self.defaults or {}
        )
        settings |= {key: value for key, value in request.items() if key not in self.ignores}
        is_chat = "messages" in request
        prompt = (
            tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_dict=False)
            if is_chat
            else tokenizer.encode(request["prompt"])
        )
        output, rows = self._generate(prompt, settings, np.random.default_rng(seed))
        text = tokenizer.decode(output, skip_special_tokens=True)
        choice = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        choice |= {"index": 0, "finish_reason": "stop" if output[-1] in END_IDS else "length"}
        if request.get("logprobs") and self.shape != "text":
            width = request.get("top_logprobs", 0) if is_chat else request["logprobs"]
            content = [
                self._entry(id, row[id])
                | {
                    "top_logprobs": [
                        self._entry(int(x), row[x]) for x in np.argsort(-row, kind="stable")[:width]
                    ]
                }
                for id, row in zip(output, rows, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        if self.shape == "vllm":
            choice |= {"token_ids": output, "prompt_token_ids": prompt}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        return {"id": f"answer-{seed}", "model": "tiny", "choices": [choice], "usage": usage}

    def pair(self, content="hello", seed=0, **settings):
        messages = [{"role": "user", "content": content}]
        request = {"messages": messages, "max_tokens": 32, "logprobs": True, "top_logprobs": 8} | settings
        return {"request": request, "response": self.answer(request, seed)}


@contextmanager
def serving(reply):
    """`reply(path, headers, body)` gives a status, a body and further headers. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, *more = reply(self.path, self.headers, json.loads(sent) if sent else None)
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | (more[0] if more else {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
