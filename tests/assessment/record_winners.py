"""Runs vLLM's and SGLang's own samplers on Triton's interpreter, and prints winners.json.

Unpack each release's wheel into a folder named like `vllm-0.36.0` or `sglang-1.0.1`, then:

    TRITON_INTERPRET=1 PYTHONPATH=tests python tests/assessment/record_winners.py FOLDER...
"""

import ast
import inspect
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from support.seeds import PROMPT, RECORDED_ROWS, RECORDED_SEED, RECORDED_TEMPERATURE, made_up_logits

LOGITS = torch.from_numpy(made_up_logits(RECORDED_ROWS))
SEEDS, POSITIONS = torch.full([RECORDED_ROWS], RECORDED_SEED), torch.arange(RECORDED_ROWS) + len(PROMPT) - 1


def vllm(folder):
    device = SimpleNamespace(
        log1p=lambda x: tl.log(1 + x.to(tl.float64)).to(tl.float32)
    )  # libdevice needs a GPU
    sys.modules["vllm.triton_utils"] = SimpleNamespace(tl=tl, triton=triton, tldevice=device, HAS_TRITON=True)
    sys.modules["vllm.v1.worker.gpu.spec_decode.draft_logits"] = SimpleNamespace(draft_logits_row=None)
    sample = runpy.run_path(folder / "vllm/v1/worker/gpu/sample/gumbel.py")["gumbel_sample"]
    rows = torch.arange(RECORDED_ROWS, dtype=torch.int32)
    known = {"idx_mapping": rows, "expanded_idx_mapping": rows, "seed": SEEDS, "pos": POSITIONS}
    known |= {"temperature": torch.full([RECORDED_ROWS], RECORDED_TEMPERATURE), "apply_temperature": True}
    known |= {"is_drafting": False}
    return {
        "": sample(LOGITS, **{k: v for k, v in known.items() if k in inspect.signature(sample).parameters})
    }


def sglang(folder):
    def murmur_hash32(seeds, positions, columns):
        kernel = runpy.run_path(next(folder.rglob("murmur_hash.py")))["murmur_hash32_kernel"]
        hashes = torch.empty(len(seeds), len(columns), dtype=torch.uint32)
        kernel[len(seeds), 1](seeds, positions, columns, hashes, *hashes.shape, BLOCK_SIZE=2048)
        return hashes

    module = ast.parse((folder / "sglang/srt/layers/sampler.py").read_text())
    [function] = (node for node in module.body if getattr(node, "name", "") == "multinomial_with_seed")
    function.decorator_list, scope = [], {"torch": torch, "murmur_hash32": murmur_hash32}
    exec(ast.unparse(function), scope)
    scaled = LOGITS / RECORDED_TEMPERATURE
    weights = scaled.log_softmax(1) if function.args.args[0].arg == "logprobs" else scaled.softmax(1)
    ranked, order = weights.sort(descending=True)  # as it does when any request of the batch truncates
    by_id, by_rank = (scope[function.name](x, SEEDS, POSITIONS) for x in (weights, ranked))
    return {"": by_id, " sorted": order.gather(1, by_rank)}


if __name__ == "__main__":
    lines = [
        f'  "{folder.name}{kind}": {json.dumps(winners.flatten().tolist())}'
        for folder in map(Path, sys.argv[1:])
        for kind, winners in (vllm if folder.name.startswith("vllm") else sglang)(folder).items()
    ]
    print("{", ",\n".join(lines), "}", sep="\n")
