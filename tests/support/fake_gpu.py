"""The engine's own CUDA branches, on tensors that have a device, a shape and strides, but no values.

Each function here runs in a process that `start` has set up. Nothing is computed, so every trial passes. What
is learnt is that the code runs, how much memory it holds, and which kernels it launches.
"""

import ctypes
import warnings
import weakref
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.engines import admit, request
from verifier.engine import device
from verifier.engine.batching import graphs, loading
from verifier.engine.batching.loop import Loop
from verifier.engine.interface import EngineConfig
from verifier.engine.model import matmul, selftest, streaming, weights

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
GPU = SimpleNamespace(architecture=90, total=0, held=0, peak=0, waits=0, variants=None, compiled=None)
aten = torch.ops.aten


def start():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import fla.utils  # it must look for a device before there seems to be one

    fla.utils.IS_TF32_SUPPORTED = True  # which chooses the solver that a GPU runs
    import fla.ops.gated_delta_rule

    if not torch.version.cuda:
        # Indexing asks for a device's guard, which this build has none of for CUDA. The CPU's does nothing.
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
        guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[1] = guards[0]
    _fake_torch()
    _fake_triton()


def _fake_torch():
    def nothing(*_, **__):
        return None

    def stream(*_):
        return SimpleNamespace(synchronize=nothing, record_event=lambda: SimpleNamespace(synchronize=nothing))

    class AtOnce:
        """In place of the reader's thread, since fake tensors belong to one."""

        def __init__(self, *_):
            pass

        def submit(self, function, *arguments):
            future = Future()
            future.set_result(function(*arguments))
            return future

    cuda = torch.cuda
    cuda.is_available, cuda.device_count, cuda.current_device = lambda: True, lambda: 1, lambda: 0
    cuda.get_device_capability = lambda *_: divmod(GPU.architecture, 10)
    cuda.get_device_name = lambda *_: "a fake GPU"
    cuda.mem_get_info = lambda *_: (GPU.total - GPU.held, GPU.total)
    cuda.set_device = cuda.synchronize = cuda.empty_cache = cuda._lazy_init = nothing
    cuda.Stream = cuda.current_stream = stream
    cuda.device = cuda.stream = cuda.graph = lambda *_, **__: nullcontext()
    cuda.CUDAGraph = lambda: SimpleNamespace(pool=nothing, replay=nothing)
    torch.backends.cuda.preferred_blas_library = torch.backends.cudnn.version = nothing
    torch.Generator = lambda _: SimpleNamespace(manual_seed=nothing)
    device.host_memory = lambda: (GPU.host_bytes, GPU.host_bytes)
    device.stage = graphs.stage = lambda arrays, pinned: torch.empty(
        device._offsets(arrays)[-1], dtype=torch.uint8
    )
    streaming.ThreadPoolExecutor, weights.Shard.read_into = AtOnce, nothing


def _fake_triton():
    """A launch is specialised as it would be, and then noted in `GPU.variants` or compiled."""
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: GPU.architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", GPU.architecture, 32),
        )
    )

    def pointer(x):
        if not isinstance(x, torch.Tensor):
            return x
        assert x.is_cuda, "a kernel was given a tensor on the host"
        return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: 512 + x.storage_offset() * x.element_size())

    def run(function, *args, grid, warmup, specialise=JITFunction.run, **kwargs):
        if GPU.variants is not None:
            kwargs = {name: pointer(value) for name, value in kwargs.items()}
            if kernel := specialise(function, *map(pointer, args), grid=grid, warmup=True, **kwargs):
                GPU.compiled[kernel.name] = (
                    kernel.metadata.shared,
                    kernel.metadata.num_warps,
                    kernel.asm["ptx"],
                )

    def is_skipped(fn, key, **_):
        GPU.variants.add((fn.name, key))
        return GPU.compiled is None or fn.name in GPU.compiled

    JITFunction.run, knobs.runtime.jit_cache_hook = run, is_skipped


class Watcher(TorchDispatchMode):
    """Counts the device's memory and the waits for it, and answers questions about values with yes."""

    def __init__(self):
        super().__init__()
        self._storages = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (
            aten.equal.default,
            aten.is_nonzero.default,
            aten.item.default,
            aten._local_scalar_dense.default,
        ):
            GPU.waits += 1
            return True
        if function is aten._scaled_mm.default:
            assert GPU.architecture == 90
            require_cublaslt_layout(*args[:4])
            result = args[0].new_empty(len(args[0]), args[1].shape[1], dtype=torch.bfloat16)
        else:
            result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage):
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            GPU.held += storage.nbytes()
            GPU.peak = max(GPU.peak, GPU.held)
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, key, size):
        if key in self._storages:
            self._storages.remove(key)
            GPU.held -= size


def require_cublaslt_layout(a, b, a_scales, b_scales):
    """Of the block FP8 matmul: all but the left operand are in column order."""
    rows, inner = a.shape
    assert (
        rows % 64 == 0 and a.is_contiguous() and all(x.t().is_contiguous() for x in (b, a_scales, b_scales))
    )
    assert a_scales.shape == (rows, inner // 128) and b_scales.shape == (inner // 128, b.shape[1] // 128)


@contextmanager
def _gpu(architecture, total_bytes=80 * 10**9, host_bytes=64 * 10**9):
    from verifier_kernels.delta import pinned_rule

    vars(GPU).update(
        architecture=architecture, total=total_bytes, held=0, peak=0, variants=None, compiled=None
    )
    GPU.host_bytes = host_bytes
    for chosen in pinned_rule, matmul.choose_library, matmul.runs_in_block_fp8:
        chosen.cache_clear()
    watcher = Watcher()
    with (
        torch.inference_mode(),
        FakeTensorMode(allow_non_fake_inputs=True),
        watcher,
        patch("verifier.engine.model.trial.log.log", side_effect=AssertionError("a trial failed")),
    ):
        yield
    watcher._storages.clear()


def _launch_all(runner, requests):
    budget = runner.memory.batch_tokens
    loop = Loop(runner, budget)
    admit(loop, *requests)
    while chunks := runner.plan([job for job in loop.jobs if job.done < len(job.tokens)], budget):
        runner.launch(chunks, budget)


def serve(architecture, source, requests, host_bytes=64 * 10**9, **settings):
    """Load a folder or a shape, warm up, and launch the requests."""
    with _gpu(architecture, host_bytes=host_bytes):
        GPU.variants = set()
        folder, shape = (source, None) if isinstance(source, Path) else (Path(), source)
        runner = loading.load_runner(EngineConfig(folder, **settings), shape)
        list(runner.warm_up_steps(runner.memory.batch_tokens))
        warm, GPU.waits = set(GPU.variants), 0
        _launch_all(runner, requests)
        return SimpleNamespace(
            stack=runner.stack,
            memory=runner.memory,
            graphs=runner.graphs.sizes,
            kernels={name for name, _ in warm},
            compiled_late=sorted(name for name, _ in GPU.variants - warm),
            waits=GPU.waits,
        )


def self_test(architecture):
    with _gpu(architecture):
        return selftest.self_test()


def compile_kernels(architecture, shape, **settings):
    """The first variant of each kernel that a load tries, as name: (shared memory, warps, PTX)."""
    with _gpu(architecture), patch.object(matmul, "row_counts", lambda *_: ()):
        GPU.variants, GPU.compiled = set(), {}
        loading.load_runner(EngineConfig(Path(), **settings), shape)
        return GPU.compiled


def fill_memory(architecture, total_bytes, shape):
    """The plan, and the most memory held in a full batch at the end of the longest Task that it allows."""
    with _gpu(architecture, total_bytes), patch.object(matmul, "row_counts", lambda _, most: [most - 64]):
        runner = loading.load_runner(EngineConfig(Path()), shape)
        longest, budget = runner.memory.longest_task, runner.memory.batch_tokens
        loop = Loop(runner, budget)
        admit(loop, request(longest // 2, longest - longest // 2))
        [job], decoder = loop.jobs, runner.decoder
        job.history, job.recurrence = decoder.new_history(len(job.tokens)), decoder.new_recurrence()
        job.done = (len(job.tokens) - budget) // budget * budget
        runner.cache.reach = 0
        runner.launch(runner.plan([job], budget), budget)
        return runner.memory, GPU.peak
