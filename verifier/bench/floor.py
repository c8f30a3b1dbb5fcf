"""The floor: a model's matmuls and nothing else, each by the fastest library on this machine."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self

import torch
from torch.nn.functional import linear

from verifier.bench.timing import seconds
from verifier.bench.workloads import Sequence, count_tokens
from verifier.engine.batching.runner import head_rows
from verifier.engine.device import prepare
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.linear import Matrix
from verifier.engine.model.matmul import Library, block_fp8, libraries
from verifier_kernels.activation import FP8, GROUP, Activation, Form, quantise

MOST_WEIGHTS = {"cpu": 1 << 24, "cuda": 1 << 28}  # a larger matrix is timed on this many of them
MOST_CALLS = {"cpu": 6, "cuda": 256}  # of one shape in a turn. A GPU needs many, to reach its steady clock.


class Shape(NamedTuple):
    outputs: int
    inputs: int
    in_fp8: bool

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        return cls(matrix.outputs, matrix.inputs, Form.QUANTISED in matrix.form)


class Matmuls(NamedTuple):
    """How often one token meets each shape. Only an output token meets the head's."""

    body: Counter[Shape]
    head: Counter[Shape]
    body_rows: int
    head_rows: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, decoder: Decoder, batch_tokens: int) -> Self:
        body = Counter(Shape.of(matrix) for linear in decoder.linears for matrix in linear.matrices)
        head, rows = Counter(map(Shape.of, decoder.head.matrices)), head_rows(decoder.shape, decoder.device)
        return cls(body, head, batch_tokens, rows, decoder.dtype, decoder.device)


class Floor:
    def __init__(self, matmuls: Matmuls) -> None:
        prepare(matmuls.device)
        common = matmuls.dtype, matmuls.device
        self._body = [_Matmul(*counted, matmuls.body_rows, *common) for counted in matmuls.body.items()]
        self._head = [_Matmul(*counted, matmuls.head_rows, *common) for counted in matmuls.head.items()]

    def libraries(self) -> list[str]:
        """For each shape, the one that was fastest most often."""
        return sorted({matmul.winners.most_common(1)[0][0] for matmul in (*self._body, *self._head)})

    def seconds(self, sequences: list[Sequence]) -> float:
        """Timed afresh, on full batches."""
        body, head = (sum(matmul.seconds_a_row() for matmul in part) for part in (self._body, self._head))
        return count_tokens(sequences) * body + sum(len(output) for _, output in sequences) * head


class _Matmul:
    """All the matrices of one shape. Operands are ready in the library's own form, and nothing is rounded."""

    def __init__(self, shape: Shape, count: int, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        timed = min(shape.outputs, MOST_WEIGHTS[device.type] // shape.inputs // GROUP * GROUP)
        self._device, self._calls = device, min(count, MOST_CALLS[device.type])
        self._scale = count / self._calls * shape.outputs / timed / rows
        self._libraries = dict(_candidates(shape._replace(outputs=timed), rows, dtype, device))
        self.winners: Counter[str] = Counter()

    def seconds_a_row(self) -> float:
        """Every library runs in every turn, so that one unlucky trial cannot raise the floor for good."""
        elapsed, name = min((self._time(multiply), name) for name, multiply in self._libraries.items())
        self.winners[name] += 1
        return self._scale * elapsed

    def _time(self, multiply: Callable[[], object]) -> float:
        def repeat() -> None:
            for _ in range(self._calls):
                multiply()

        multiply()  # the cores may have been asleep
        return seconds(repeat, self._device)


def _candidates(
    shape: Shape, rows: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Also those that the engine may not use, because a row's bits depend on its batch."""
    x, weight = (torch.randn(n, shape.inputs, device=device, dtype=dtype) for n in (rows, shape.outputs))
    if shape.in_fp8:
        scales = torch.ones(shape.outputs // GROUP, shape.inputs // GROUP, device=device)
        yield "block-fp8", partial(block_fp8, Activation(None, *quantise(x)), weight.to(FP8), scales)
        return
    ours = libraries(device, dtype)
    has_plain = any(library.multiply is linear for library in ours)
    for library in ours if has_plain else (*ours, Library("torch", ours[0].dtype, linear)):
        operands = x.to(library.dtype), library.pack(weight.to(library.dtype)), None
        yield library.name, partial(library.multiply, *operands)
