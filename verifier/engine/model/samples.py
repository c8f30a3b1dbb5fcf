"""Made-up inputs for each operation, at a model's own sizes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from verifier.engine.model.architecture import Architecture, DeltaShape
from verifier.engine.model.attention import NO_TILES
from verifier.engine.model.batch import Batch, Segment
from verifier_kernels.activation import Form
from verifier_kernels.operations import Operations
from verifier_kernels.twins import BLOCK

LENGTHS = 1, 2, 3, 65, 200  # of sequences, which leave some rows of padding
CPU_TRIAL_ROWS = 384  # there a kernel's work for one row does not change with the batch


class Sample:
    """A batch of seeded values. With `skip`, the same batch without its first sequences."""

    def __init__(
        self, lengths: tuple[int, ...], device: torch.device, dtype: torch.dtype, skip: int = 0
    ) -> None:
        self.device, self.dtype, self.lengths = device, dtype, lengths[skip:]
        self._all, self._skip = lengths, skip
        segments = [Segment(np.zeros(length, np.uint32), 0, range(0)) for length in self.lengths]
        self.inputs = Batch(segments, BLOCK, NO_TILES).to(device)
        self.real, self.padded = sum(self.lengths), len(self.inputs.tokens)

    @classmethod
    def pair(cls, rows: int, device: torch.device, dtype: torch.dtype) -> tuple["Sample", "Sample"]:
        """A batch of `rows`, and its last few sequences alone."""
        lengths = max(rows - sum(LENGTHS) - 5, 7), *LENGTHS
        return cls(lengths, device, dtype), cls(lengths, device, dtype, 1)

    def fixed(self, *shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(hash((seed, *shape)) % 2**32)
        return torch.randn(shape, generator=generator, device=self.device, dtype=dtype)

    def rows(self, *shape: int, dtype: torch.dtype | None = None, seed: int = 0) -> Tensor:
        """[padded rows, *shape]"""
        values = self.fixed(sum(self._all), *shape, dtype=dtype or self.dtype, seed=seed)[-self.real :]
        return pad(values, (0, 0) * len(shape) + (0, self.padded - self.real))

    def each(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[sequences, *shape]"""
        return self.fixed(len(self._all), *shape, dtype=dtype or self.dtype)[self._skip :].clone()


# Returns tensors and Activations, however nested, that each have a row for every token or every sequence.
Case = Callable[[Operations, Sample], Any]


def cases(shape: Architecture, forms: Mapping[str, set[Form]]) -> Iterator[tuple[str, str, Case]]:
    """The operation's name, a label and the case. `forms` has what each norm or gate must produce."""
    gated = shape.delta is not None
    projected = (shape.heads * (1 + gated) + 2 * shape.kv_heads) * shape.head_size

    def add_norm(ops: Operations, sample: Sample, form: Form) -> Any:
        stream, weight = sample.rows(shape.hidden), sample.fixed(shape.hidden)
        updates = None, sample.rows(shape.hidden, seed=1)
        return [ops.add_norm(stream, update, weight, shape.eps, form) for update in updates]

    def swiglu(ops: Operations, sample: Sample, form: Form) -> Any:
        return ops.swiglu(sample.rows(2 * shape.intermediate).mul_(4), form)

    def gate_heads(ops: Operations, sample: Sample, form: Form) -> Any:
        gates = sample.rows(projected) if gated else None
        return ops.gate_heads(sample.rows(shape.heads, shape.head_size), gates, form)

    def gated_norm(ops: Operations, sample: Sample, form: Form) -> Any:
        assert shape.delta
        widths, heads, size = shape.delta.widths, shape.delta.value_heads, shape.delta.value_size
        gate = sample.rows(sum(widths) + widths[2])[:, sum(widths) :]
        return ops.gated_norm(sample.rows(heads, size), gate, sample.fixed(size), shape.eps, form)

    def rotate(ops: Operations, sample: Sample) -> Any:
        qkv, angles = sample.rows(projected), sample.rows(2, shape.rotary // 2)
        kv = qkv.new_empty(2, len(qkv), shape.kv_heads, shape.head_size)
        norms = sample.fixed(2, shape.head_size) if shape.head_norms else None
        return ops.rotate(qkv, angles, norms, shape.eps, shape.heads, gated, kv), kv[0], kv[1]

    def merge_attention(ops: Operations, sample: Sample) -> Any:
        out, other = (sample.rows(shape.heads, shape.head_size, seed=seed) for seed in range(2))
        lse, other_lse = (
            9 * sample.rows(shape.heads, dtype=torch.float32, seed=seed).t().contiguous() for seed in range(2)
        )
        return ops.merge_attention(out[: sample.real], lse[:, : sample.real], other, other_lse).t(), out

    def logits(sample: Sample) -> list[Tensor]:
        """Coarse enough to tie everywhere, with some tokens ruled out and the best one last.

        Under penalties they come in float32.
        """
        x = (2 * sample.each(shape.vocab_size)).round()
        x[-2, shape.vocab_size // 40 : shape.vocab_size // 2].fill_(-torch.inf)
        x[-1, -1].fill_(20)
        return [x] if x.dtype == torch.float32 else [x, x.float()]

    def rank_logits(ops: Operations, sample: Sample) -> Any:
        ranked = (ops.rank_logits(x, min(20, shape.vocab_size // 2)) for x in logits(sample))
        # The last can be near 0, where only the absolute error matters.
        return [(top, ids, 1 + log_total[:, None]) for top, ids, log_total in ranked]

    def weigh_logits(ops: Operations, sample: Sample) -> Any:
        targets = torch.full((len(sample.lengths),), shape.vocab_size * 5 // 7, device=sample.device)
        weighed = (ops.weigh_logits(x, targets, x.amax(1).float(), 0.7) for x in logits(sample))
        return [(sums[:, :4, None], sums[:, 4].int()) for sums in weighed]

    for producer in add_norm, swiglu, gate_heads, gated_norm:
        for form in sorted(forms.get(producer.__name__, ()), key=lambda form: form.value):
            label = producer.__name__ + " to FP8" * (Form.QUANTISED in form)
            label += " with power-of-two scales" * (Form.POWER_OF_TWO in form)
            yield producer.__name__, label, partial(producer, form=form)
    for case in rotate, merge_attention, rank_logits, weigh_logits, *_delta_cases(shape.delta):
        yield case.__name__, case.__name__, case


def _delta_cases(shape: DeltaShape | None) -> tuple[Case, ...]:
    if not shape:
        return ()

    def convolve(ops: Operations, sample: Sample) -> Any:
        width, sequences = sum(shape.widths), sample.inputs.sequences
        x = sample.rows(width + shape.widths[2])[:, :width].split(shape.widths, 1)
        before = sample.each(shape.taps - 1, width).split(shape.widths, 2)
        return [
            ops.convolve(x[part], sample.fixed(shape.taps, shape.widths[part]), before[part], sequences, *how)
            for part, how in ((1, (shape.key_size, True)), (2, (shape.value_size, False)))
        ]

    def delta_gates(ops: Operations, sample: Sample) -> Any:
        heads = sample.fixed(shape.value_heads)
        decay, strength = ops.delta_gates(6 * sample.rows(2 * len(heads)), heads.exp(), -heads)
        return decay[..., None], strength  # each decay on its own, since the small ones matter most

    def delta_rule(ops: Operations, sample: Sample) -> Any:
        states = sample.each(shape.value_heads, shape.key_size, shape.value_size, dtype=torch.float32)
        return ops.delta_rule(*delta_inputs(shape, sample), states, sample.inputs.sequences, True)

    return convolve, delta_gates, delta_rule


def delta_inputs(shape: DeltaShape, sample: Sample) -> list[Tensor]:
    """q, k, v, decay and strength."""
    q, k = (
        normalize(sample.rows(shape.key_heads, shape.key_size, dtype=torch.float32, seed=seed), dim=-1)
        for seed in range(2)
    )
    decay = -0.05 * sample.rows(shape.value_heads, dtype=torch.float32).abs()
    strength = sample.rows(shape.value_heads, seed=1).sigmoid()
    return [
        q.to(sample.dtype),
        k.to(sample.dtype),
        sample.rows(shape.value_heads, shape.value_size, seed=2),
        decay,
        strength,
    ]
