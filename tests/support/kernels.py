"""The CUDA path's arithmetic without a GPU. Each function here runs in a process of its own, set up by
`interpret`, because Triton decides between interpreting and compiling when it is imported."""

import builtins
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from support.engines import score
from support.fake_gpu import require_cublaslt_layout
from verifier.engine.batching import graphs, loading
from verifier.engine.interface import EngineConfig
from verifier.engine.model import matmul, selftest
from verifier.engine.model.flash import choose_flash
from verifier.engine.model.samples import Sample
from verifier_kernels.activation import FP8
from verifier_kernels.operations import TWINS, fused

CPU = torch.device("cpu")
CUDNN_PLANS = set()  # the shapes and strides that cuDNN has been given


def process(initializer):
    return ProcessPoolExecutor(1, get_context("spawn"), initializer)


def interpret():
    """Turn the interpreter on, and mend the places where it departs from a GPU."""
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import triton.language as tl
    from fla.ops.common import chunk_delta_h
    from triton.runtime import interpreter

    formats = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": FP8}

    def convert(data, source, target, _rounding=None):
        """Its own conversion truncates to bf16, and drops the carry when it rounds to FP8."""
        values = (
            torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(formats[source.name]).float()
        )
        values = values.clamp(-448, 448) if target.name == "fp8e4nv" else values
        raw = values.to(formats[target.name]).view(torch.uint8).numpy()
        return raw.view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))

    def dot(builder, a, b, *rest, plain=interpreter.InterpreterBuilder.create_dot):
        """It multiplies the bit patterns of bf16 operands."""
        return plain(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    def arithmetic(builder, a, b, operation, plain=interpreter.InterpreterBuilder.binary_op):
        """The same for sums and products."""
        if a.dtype.scalar != tl.bfloat16:
            return plain(builder, a, b, operation)
        result = plain(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), operation)
        return builder.cast_impl(result, tl.bfloat16) if result.data.dtype == np.float32 else result

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot, interpreter.InterpreterBuilder.binary_op = dot, arithmetic
    # Its loop counters are Python integers, which lack the `.to` that fla calls.
    chunk_delta_h.range = lambda count: (tl.full([], index, tl.int32) for index in builtins.range(count))
    _stand_in_for_cuda_libraries()


def attend(q, k, v, causal):
    """[positions, heads, size], one query at a time so that none depends on the others."""
    k, v = (
        x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1).contiguous() for x in (k, v)
    )
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for row, query in enumerate(q.float()):
        seen = k.shape[1] - (len(q) - 1 - row) * causal
        scores = (k[:, :seen] * query[:, None]).sum(2) * q.shape[2] ** -0.5
        out[row], lse[:, row] = (scores.softmax(1)[..., None] * v[:, :seen]).sum(1), scores.logsumexp(1)
    return out, lse


def _stand_in_for_cuda_libraries():
    """CPU bodies for FlashAttention, cuDNN and the block FP8 matmul, behind torch's real signatures."""
    global _library
    nothing = torch.empty(0)

    def flash(q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, debug):
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert most_queries >= max(2, query_bounds.diff().max()) and most_keys >= key_bounds.diff().max()
        out, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
        for (a, b), (c, d) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
            out[a:b], lse[:, a:b] = attend(q[a:b], k[c:d], v[c:d], causal)
        return out, lse, nothing, nothing, nothing

    def cudnn(q, k, v, bias, with_lse):
        assert bias is None and with_lse
        CUDNN_PLANS.add(tuple((x.shape, x.stride()) for x in (q, k, v)))
        out, lse = attend(*(x[0].transpose(0, 1) for x in (q, k, v)), causal=False)
        return (
            out.transpose(0, 1)[None],
            lse[None, ..., None],
            nothing,
            nothing,
            0,
            0,
            nothing,
            nothing,
            nothing,
        )

    def scaled_mm(a, b, a_scales, b_scales, out_dtype):
        require_cublaslt_layout(a, b, a_scales, b_scales)
        b = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.double() * a_scales.repeat_interleave(128, 1)) @ b).to(out_dtype)

    _library = torch.library.Library("aten", "IMPL")
    _library.impl("_flash_attention_forward", flash, "CPU")
    _library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
    torch._scaled_mm, matmul.has_block_fp8 = scaled_mm, lambda device: True
    matmul.row_counts = lambda device, most: [64]


def check_kernel(label, dtype):
    return selftest.check(
        label, selftest.small_cases(True)[label], fused(), Sample((3, 1, 2, 66), CPU, dtype)
    )


def cuda_runner(folder, ops, tile, **settings):
    """The runner as CUDA would build it, on CPU tensors."""

    def attention(_, shape, device, dtype, rows):
        attend = choose_flash(TWINS, shape, device, dtype, tile)
        attend._ops = ops
        return attend

    with patch.multiple(
        loading, choose_kernels=lambda *_: (ops, []), choose_attention=attention, BATCH_TOKENS={"cpu": 128}
    ):
        return loading.load_runner(EngineConfig(folder, "cpu", **settings))


def score_on_kernels(folder, requests, tile, batch_tokens):
    runner = cuda_runner(folder, fused(), tile)
    return runner.stack, score(runner, *requests, batch_tokens=batch_tokens)


def score_in_tiles(folder, tile, runs):
    """Each run is (requests, batch_tokens), on one prefix cache. Also counts cuDNN plans made after start."""
    runner = cuda_runner(folder, TWINS, tile)
    planned = len(CUDNN_PLANS)
    scores = [score(runner, *requests, batch_tokens=budget, cold=cold) for requests, budget, cold in runs]
    return scores, len(CUDNN_PLANS) - planned


def score_with_and_without_graphs(folder, requests, stale=False):
    """A replay reruns the pass with the host's layout as captured, and only the device's arrays new.

    A stale graph ignores those too.
    """
    kernels, replays = fused(), []
    runner = cuda_runner(
        folder,
        TWINS._replace(row_multiple=64, convolve=kernels.convolve, delta_rule=kernels.delta_rule),
        1 << 20,
    )
    decoder = runner.decoder

    def record(_, inputs):
        rows = len(inputs.tokens)
        inputs = inputs._replace(tokens=inputs.tokens.clone()) if stale else inputs
        outputs = torch.empty(rows, decoder.shape.hidden, dtype=decoder.dtype), decoder.new_history(rows)

        def replay():
            replays.append(rows)
            for output, result in zip(outputs, decoder.forward(inputs), strict=True):
                output.copy_(result)

        return SimpleNamespace(replay=replay), *outputs

    launched = score(runner, *requests)
    graphs.Graphs._record, graphs.MOST_ROWS = record, 192
    list(runner.graphs.capture())
    replays.clear()
    return launched, score(runner, *requests), replays
