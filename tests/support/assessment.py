"""Transcripts of the devnet's tiny model, and ways to judge them."""

import copy
import json
from functools import cache

from verifier.devnet.kinds import WorkerKind
from verifier.devnet.tiny import write_tiny_model
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.check import check_transcripts

TOP_K, CONTEXT = 8, 256


class TinyModel:
    """transformers generates step by step, and our engine checks."""

    def __init__(self, folder):
        from verifier.devnet.worker import GeneratingWorker

        self.folder, self.profile = folder / "model", folder / "profile"
        write_tiny_model(self.folder, top_k=TOP_K, context_length=CONTEXT).save(self.profile)
        self.verifier = Verifier(self.profile, device="cpu")
        self._generate = cache(GeneratingWorker(self.verifier.tokenizer, TOP_K, "cpu").generate)

    def transcript(self, prompt="hello", kind=WorkerKind.HONEST, tokens=24, temperature=0.0, seed=0):
        generation = self._generate(prompt, kind, tokens, temperature, seed)
        values = generation.values
        line = {
            "id": f"{kind}/{prompt}",
            "messages": json.loads(generation.input)["messages"],
            "input_token_ids": generation.prompt_ids,
            "generated_token_ids": generation.generated_ids,
            "sampling": {"temperature": temperature, "seed": seed, "max_tokens": tokens},
            "text": generation.output.decode(),
            "finish_reason": "stop" if generation.finish_reason.name == "EOS_TOKEN" else "length",
            "logprobs": (values.logprob_fp / 1e6).tolist(),
            "top_ids": values.top_ids.tolist(),
            "top_logprobs": (values.top_logprob_fp / 1e6).tolist(),
        }
        return copy.deepcopy(line)


def checked(verifier, *lines):
    """The results and the totals, after a round through strict JSON."""
    *results, last = json.loads(json.dumps(list(check_transcripts(lines, verifier)), allow_nan=False))
    return results, last["totals"]


def judged(verifier, line):
    return checked(verifier, line)[0][0]


def statuses(result):
    return {finding["id"]: finding["status"] for finding in result["findings"]}


def finding(result, name):
    return next(finding for finding in result["findings"] if finding["id"] == name)


def without(line, *keys):
    return {key: value for key, value in line.items() if key not in keys}
