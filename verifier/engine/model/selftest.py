"""Each kernel against its twin and against itself in another batch, on the device that will run it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verifier.engine.device import choose_device, has_cpu_kernels, prepare
from verifier.engine.model.architecture import Architecture, DeltaShape, parse_architecture
from verifier.engine.model.layers import Attention
from verifier.engine.model.matmul import has_block_fp8
from verifier.engine.model.model import Model
from verifier.engine.model.samples import CPU_TRIAL_ROWS, Case, Sample, cases, delta_inputs
from verifier.engine.model.shapes import SHAPES
from verifier.engine.model.trial import TrialFailed, attempt, cause
from verifier.errors import EngineFault
from verifier_kernels.activation import Activation, Form, dequantise
from verifier_kernels.operations import TWINS, Operations, compiled
from verifier_kernels.twins import BLOCK

# The largest error in a row, relative to the row's largest value. Two results may round to either side,
# and some are rounded twice, so the allowance is two steps of the format.
TOLERANCE = {torch.bfloat16: 2 * 2**-7, torch.float16: 2 * 2**-10, torch.float32: 1e-5}
FP8_TOLERANCE = 1 / 8 + 2**-7  # one step of e4m3, and the rounding before it
DELTA_ROUNDINGS = 3  # fla rounds the solved system, the state and the writes to the model's dtype

# Small models for a test with no model at hand. No tile divides the first's sizes, and the second has the
# 27B's heads in whole FP8 groups.
AWKWARD = replace(
    parse_architecture(SHAPES["smollm2-135m"]),
    vocab_size=4200,
    hidden=216,
    intermediate=216,
    heads=4,
    kv_heads=2,
    head_size=80,
    rotary=80,
)
GROUPED = replace(
    AWKWARD,
    vocab_size=1280,
    hidden=384,
    intermediate=384,
    heads=2,
    kv_heads=1,
    head_size=256,
    rotary=64,
    head_norms=True,
    delta=DeltaShape(1, 2, 128, 128, 4),
)
PRODUCERS = "add_norm", "swiglu", "gate_heads", "gated_norm"


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def self_test(device: str | None = None) -> list[Check]:
    """For `doctor`. An engine that starts tries its own model's shapes, in `choose_kernels`."""
    chosen = choose_device(device)
    ops = prepare(chosen)
    if has_cpu_kernels(chosen, torch.bfloat16):
        ops = compiled()
    if ops is TWINS:
        return [
            Check("twins", True, "this CPU runs the PyTorch twins themselves, so no kernel needs comparing")
        ]
    whole, part = Sample.pair(512, chosen, torch.bfloat16)
    with_fp8 = has_block_fp8(chosen)
    return [check(label, case, ops, part, whole) for label, case in small_cases(with_fp8).items()]


def small_cases(with_fp8: bool) -> dict[str, Case]:
    forms = {Form.PLAIN}
    if with_fp8:
        forms |= {Form.PLAIN | Form.QUANTISED, Form.QUANTISED | Form.POWER_OF_TWO}
    hybrid = cases(GROUPED, dict.fromkeys(PRODUCERS, forms))
    dense = cases(AWKWARD, {name: {Form.PLAIN} for name in PRODUCERS[:2]})
    return {label: case for _, label, case in dense} | {f"{label}, hybrid": case for _, label, case in hybrid}


def check(label: str, case: Case, ops: Operations, part: Sample, whole: Sample | None = None) -> Check:
    try:
        worst = _compare(label, case, ops, part, whole)
    except Exception as error:  # a compiler or driver can raise anything, and the report must go on
        return Check(label, False, cause(error))
    return Check(label, True, f"largest relative error {worst:.1e}")


def choose_kernels(ops: Operations, model: Model, rows: int) -> tuple[Operations, list[str]]:
    """Try the kernels at this model's sizes in a batch of `rows`. Also names those that twins replace."""
    found = cases(model.shape, _forms(model))
    return _choose(ops, found, model.shape, rows, model.device, model.dtype)


def choose_head_kernels(
    ops: Operations, vocab_size: int, device: torch.device, dtype: torch.dtype
) -> tuple[Operations, list[str]]:
    """The same for a model whose layers transformers runs."""
    shape = replace(AWKWARD, vocab_size=vocab_size)
    return _choose(ops, (case for case in cases(shape, {}) if "logits" in case[0]), shape, 0, device, dtype)


def _choose(
    ops: Operations,
    found: Iterable[tuple[str, str, Case]],
    shape: Architecture,
    rows: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Operations, list[str]]:
    if ops is TWINS:
        if not has_cpu_kernels(device, dtype):
            return ops, []
        if (ops := attempt("The CPU's compiler", compiled) or TWINS) is TWINS:
            return ops, ["all"]
    on_cpu = device.type == "cpu"
    whole, part = Sample.pair(min(rows, CPU_TRIAL_ROWS) if on_cpu else rows, device, dtype)
    by_name = defaultdict(list)
    for name, label, case in found:
        if getattr(ops, name) is not getattr(TWINS, name):
            by_name[name].append((label, case))

    def trial(name: str, tried: Operations) -> bool:
        for label, case in by_name[name]:
            _compare(label, case, tried, part, whole)
        if name == "delta_rule":
            _require_exact_resumption(tried, shape, part)
        return True

    failed = [name for name in by_name if not attempt(f"The {name} kernel", partial(trial, name, ops))]
    for name in failed:
        if not attempt(f"The twin of {name}", partial(trial, name, TWINS)):
            raise EngineFault(f"neither the {name} kernel nor its twin gives repeatable results on {device}")
    return ops._replace(**{name: getattr(TWINS, name) for name in failed}), failed


def _forms(model: Model) -> Mapping[str, set[Form]]:
    forms = defaultdict(set, add_norm={Form.PLAIN})
    for layer in model.layers:
        forms["add_norm"] |= {layer.mixer.form, layer.mlp.gate_up.form}
        forms["swiglu"].add(layer.mlp.down.form)
        forms["gate_heads" if isinstance(layer.mixer, Attention) else "gated_norm"].add(layer.mixer.out.form)
    return forms


def _compare(label: str, case: Case, ops: Operations, part: Sample, whole: Sample | None) -> float:
    """Returns the largest relative error."""
    tolerance = TOLERANCE[part.dtype] * (DELTA_ROUNDINGS if label.startswith("delta_rule") else 1)
    results = list(_tensors(case(ops, part), part, tolerance))
    twins, worst = _tensors(case(TWINS, part), part, tolerance), 0.0
    for index, ((actual, allowed), (expected, _)) in enumerate(zip(results, twins, strict=True)):
        scale = expected.double().abs().amax(-1, keepdim=True).clamp_min(1e-30)
        errors = (actual.double() - expected.double()).abs() / scale
        if not (errors <= allowed).all():
            wrong = (~(errors <= allowed)).nonzero()[:3].tolist()
            raise TrialFailed(f"result {index} differs from the twin's at {wrong}")
        worst = max(worst, errors.max().item())
    if whole:
        in_batch = _tensors(case(ops, whole), whole, tolerance, part.real)
        for index, ((alone, _), (packed, _)) in enumerate(zip(results, in_batch, strict=True)):
            if not torch.equal(alone, packed[-len(alone) :]):
                raise TrialFailed(f"result {index} depends on the other rows of its batch")
    return worst


def _tensors(result: Any, sample: Sample, tolerance: float, last: int = 0) -> Iterator[tuple[Tensor, float]]:
    """Each without its padding, and with its tolerance. `last` keeps only so many rows."""
    rows = slice(sample.real - last if last else 0, sample.real)
    if isinstance(result, Tensor):
        yield result[rows] if len(result) >= sample.real else result, tolerance * result.is_floating_point()
    elif isinstance(result, Activation) and result.codes is not None and result.scales is not None:
        yield from _tensors(result.plain, sample, tolerance, last)
        yield dequantise(result.codes[rows], result.scales[:, rows]), FP8_TOLERANCE
    elif result is not None:
        for part in result:
            yield from _tensors(part, sample, tolerance, last)


def _require_exact_resumption(ops: Operations, shape: Architecture, like: Sample) -> None:
    """A Task that is cut, or found in the prefix cache, goes on from a saved state."""
    assert shape.delta
    whole, half = (Sample((length,), like.device, like.dtype) for length in (2 * BLOCK, BLOCK))
    inputs = delta_inputs(shape.delta, whole)
    expected, _ = ops.delta_rule(*inputs, None, whole.inputs.sequences, False)
    _, state = ops.delta_rule(*(x[:BLOCK] for x in inputs), None, half.inputs.sequences, True)
    resumed, _ = ops.delta_rule(*(x[BLOCK:].clone() for x in inputs), state, half.inputs.sequences, False)
    if not torch.equal(resumed, expected[BLOCK:]):
        raise TrialFailed("its result depends on where a sequence is cut")
