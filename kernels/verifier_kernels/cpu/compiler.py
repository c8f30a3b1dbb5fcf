"""Compiling a kernel for this processor, and running it on torch's threads."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from torch import Tensor

from verifier_kernels.cpu import store
from verifier_kernels.cpu.language import DOUBLE, ELEMENTS, FLOAT, INDEX, Array, Program, Value, Variable

Argument = Tensor | int | float | None
Kind = tuple[torch.dtype, int] | type  # a tensor's dtype and dimensions, or any other argument's type


class Target(NamedTuple):
    name: str
    features: str

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))


@cache
def host() -> Target:
    """Raises where running a kernel would crash the process."""
    binding.check_jit_execution()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = Target(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    if target.has("sse2") and not target.has("avx2", "fma", "f16c"):  # LLVM would call helpers that we lack
        raise OSError("this processor lacks AVX2, FMA or F16C")
    return target


@cache
def _on_every_thread() -> Any:
    """From the OpenMP library that torch has loaded. Threads of our own would compete with its idle ones."""
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return parallel


class Kernel:
    """Wraps `body(program, item, *arguments, **constants)`, which does one item of the work.

    It is compiled once for each set of constants and of the arguments' kinds.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._loaded = cache(self._load)

    def __call__(self, items: int, *arguments: Argument, at_once: int = 1, **constants: int) -> None:
        """A free thread takes the next `at_once` items. Nothing checks that they lie within the tensors."""
        # The threads share these words: the next item to take, two settings, and then the arguments.
        words, kinds = [0, items, at_once], list[Kind]()
        for argument in arguments:
            if isinstance(argument, Tensor):
                *strides, last = argument.stride()
                assert argument.is_cpu and (last == 1 or argument.shape[-1] == 1)
                words += argument.data_ptr(), *strides
                kinds.append((argument.dtype, argument.dim()))
            else:
                is_float = isinstance(argument, float)
                words += struct.unpack("q", struct.pack("d", argument)) if is_float else [int(argument or 0)]
                kinds.append(type(argument))
        address, _owner = self._loaded(host(), *kinds, **constants)  # which must outlive the call
        _on_every_thread()(address, (ctypes.c_int64 * len(words))(*words), torch.get_num_threads(), 0)

    def _load(self, target: Target, *kinds: Kind, **constants: int) -> tuple[int, Any]:
        """The code's address, and the object that owns its memory."""
        machine = binding.Target.from_default_triple().create_target_machine(*target, opt=2, jit=True)
        name = self._body.__module__, self._body.__name__, binding.llvm_version_info
        code = store.kept(
            repr((name, target, kinds, constants)), lambda: self._compile(machine, target, kinds, constants)
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address("kernel"), engine

    def _compile(
        self, machine: Any, target: Target, kinds: tuple[Kind, ...], constants: dict[str, int]
    ) -> bytes:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), "kernel")
        program = Program(function, target.has("avx512f", "avx512bw", "avx512vl", "avx512bf16"))
        self._trace(program, Array(program, function.args[0], INDEX, (1,)), kinds, constants)
        parsed = binding.parse_assembly(str(module))
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        # The kernels are already vectors, so a full pipeline would take longer and gain nothing.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2)))
        return bytes(machine.emit_object(parsed))

    def _trace(
        self, program: Program, words: Array, kinds: tuple[Kind, ...], constants: dict[str, int]
    ) -> None:
        builder, unread = program.builder, (words[place].item() for place in range(1, 1000))
        items, at_once = next(unread), next(unread)

        def argument(kind: Kind) -> Array | Value | None:
            word = next(unread)
            if isinstance(kind, tuple):
                strides = [next(unread) for _ in range(kind[1] - 1)]
                return Array(
                    program, word.cast("inttoptr", ir.PointerType()).raw, ELEMENTS[kind[0]], (*strides, 1)
                )
            if issubclass(kind, float):
                return word.cast("bitcast", DOUBLE).cast("fptrunc", FLOAT)
            return word if issubclass(kind, int) else None

        def take() -> Value:
            return Value(program, builder.atomic_rmw("add", words.address, at_once.raw, "monotonic"))

        arguments, first = [argument(kind) for kind in kinds], Variable(take())
        for _ in program.loop(lambda: first.value < items):
            for item in program.range((first.value + at_once).at_most(items), start=first.value):
                self._body(program, item, *arguments, **constants)
            first.value = take()
        builder.ret_void()
