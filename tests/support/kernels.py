"""The CUDA path without a GPU. Each function here runs in a process of its own, set up by `interpret` or
`target_hopper`, because Triton decides between interpreting and compiling when it is imported."""

import builtins
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import torch

from support.engines import admit, score
from verifier.engine.batching.graphs import Graphs
from verifier.engine.batching.loop import Loop
from verifier.engine.batching.runner import PackedRunner
from verifier.engine.model import linear, selftest
from verifier.engine.model.architecture import parse_architecture
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.flash import choose_flash
from verifier.engine.model.layers import Parts
from verifier.engine.model.weights import Checkpoint
from verifier.files import read_json
from verifier_kernels.activation import FP8
from verifier_kernels.operations import TWINS, fused

CPU = torch.device("cpu")
CUDNN_PLANS = set()  # the shapes and strides that cuDNN has been given
LAUNCHED = {}  # in the Hopper process: each compiled variant, by its hash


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


def target_hopper():
    """Make every launch compile its kernel for an H100, with the real specialisation, and run nothing."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import fla.utils  # it must look for a device before there seems to be one

    fla.utils.IS_TF32_SUPPORTED = True  # which chooses the solver that an H100 runs
    import fla.ops.gated_delta_rule
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )

    def run(function, *args, grid, warmup, compile_only=JITFunction.run, **kwargs):
        kernel = compile_only(function, *args, grid=grid, warmup=True, **kwargs)
        LAUNCHED[kernel.hash] = kernel

    JITFunction.run = run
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
        """Insists on the layout that cuBLASLt wants: all but the left operand in column order."""
        rows, inner = a.shape
        assert (
            rows % 64 == 0
            and a.is_contiguous()
            and all(x.t().is_contiguous() for x in (b, a_scales, b_scales))
        )
        assert a_scales.shape == (rows, inner // 128) and b_scales.shape == (inner // 128, b.shape[1] // 128)
        b = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.double() * a_scales.repeat_interleave(128, 1)) @ b).to(out_dtype)

    _library = torch.library.Library("aten", "IMPL")
    _library.impl("_flash_attention_forward", flash, "CPU")
    _library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
    torch._scaled_mm, linear.has_block_fp8 = scaled_mm, lambda device: True


def check_kernel(name, dtype):
    return selftest.check(name, dict(selftest.cases(CPU, dtype, True))[name], fused(), dtype)


def cuda_runner(folder, ops, tile, cache_bytes=1 << 30):
    """The runner as CUDA would build it, on CPU tensors."""
    shape = parse_architecture(read_json(folder / "config.json"))
    attend = choose_flash(TWINS, shape, CPU, torch.bfloat16, tile)
    attend._ops = ops
    return PackedRunner(
        Decoder(Parts(shape, Checkpoint(folder, CPU), torch.bfloat16, ops, attend)), cache_bytes
    )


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
    Graphs._record = record
    runner.graphs.capture()
    replays.clear()
    return launched, score(runner, *requests), replays


@torch.inference_mode()
def compile_for_hopper(folder, tile, requests):
    """Warm up, then run the requests. Returns what each stage compiled, as (name, shared memory, PTX)."""

    def taken(known):
        return [
            (kernel.name, kernel.metadata.shared, kernel.asm["ptx"])
            for key, kernel in LAUNCHED.items()
            if key not in known
        ]

    LAUNCHED.clear()
    runner = cuda_runner(folder, fused(), tile)
    runner.rehearse(4 * tile)
    warm, known = taken({}), set(LAUNCHED)
    loop = Loop(runner, 4 * tile)
    admit(loop, *requests)
    while chunks := runner.plan([job for job in loop.jobs if job.done < len(job.tokens)], 4 * tile):
        runner.launch(chunks, 4 * tile)
    return warm, taken(known)
