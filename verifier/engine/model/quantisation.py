"""The `quantization_config` of a checkpoint: the kinds of FP8 that we run, and why any other is refused."""

from typing import Any, NamedTuple

from verifier.errors import BadInput
from verifier_kernels.activation import GROUP

BLOCKS = [GROUP, GROUP]


class Fp8(NamedTuple):
    """Which matrices are FP8 is read from their dtypes, since a config's lists name them in many ways."""

    in_blocks: bool  # a scale for each 128 x 128 block; otherwise for each output channel, or for the whole
    scale_name: str
    static_inputs: bool = False  # each matrix has an `input_scale`, which only a rounded input needs

    def scale_shapes(self, name: str, outputs: int, inputs: int) -> list[tuple[int, ...]]:
        if not self.in_blocks:
            return [(outputs, 1), (outputs,), (1,), ()]
        if inputs % GROUP:
            raise BadInput(f"{name} is FP8, but its {inputs} columns are not whole groups of {GROUP}")
        return [(-(-outputs // GROUP), inputs // GROUP)]


def parse_quantisation(config: dict[str, Any]) -> Fp8 | None:
    levels = config, config.get("text_config") or {}
    stated = (level.get(key) for level in levels for key in ("quantization_config", "compression_config"))
    if not (settings := next(filter(None, stated), None)):
        return None
    method = settings.get("quant_method")
    if method not in ("fp8", "compressed-tensors"):
        raise BadInput(f"the model is quantised with {method!r}; only unquantised and FP8 weights can be run")
    return _native(settings) if method == "fp8" else _compressed(settings)


def _native(settings: dict[str, Any]) -> Fp8:
    blocks, scheme = settings.get("weight_block_size"), settings.get("activation_scheme", "dynamic")
    _require("fmt", settings.get("fmt", "e4m3"), "e4m3")
    _require("weight_block_size", blocks, BLOCKS, None)
    _require("activation_scheme", scheme, "dynamic", "dynamic" if blocks else "static")
    _require("scale_fmt", settings.get("scale_fmt"), None, "float", "ue8m0")
    return Fp8(bool(blocks), "weight_scale_inv" if blocks else "weight_scale", scheme == "static")


def _compressed(settings: dict[str, Any]) -> Fp8:
    # The second is what a model with FP8 weights and unrounded inputs is saved as.
    _require("format", settings.get("format"), "float-quantized", "naive-quantized")
    _require("kv_cache_scheme", settings.get("kv_cache_scheme"), None)
    _require("transform_config", settings.get("transform_config"), None, {})
    _require("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format"), None, "dense")
    kinds = set()
    for group in (settings.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations")
        for side, scheme in ("weights", weights), ("input_activations", inputs):
            if scheme is not None:
                _require(f"{side}.type", scheme.get("type"), "float")
                _require(f"{side}.num_bits", scheme.get("num_bits"), 8)
                _require(f"{side}.symmetric", scheme.get("symmetric", True), True)
        _require("output_activations", group.get("output_activations"), None)
        _require("weights.strategy", weights.get("strategy"), "channel", "tensor", "block")
        if in_blocks := weights["strategy"] == "block":
            _require("weights.block_structure", weights.get("block_structure"), BLOCKS)
        kinds.add(Fp8(in_blocks, "weight_scale", bool(inputs and not inputs.get("dynamic"))))
    if len(kinds) != 1:
        raise BadInput(f"quantization_config has {len(kinds)} kinds of config_groups; exactly one is needed")
    return kinds.pop()


def _require(key: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        raise BadInput(f"quantization_config sets {key} to {value!r:.80}, which is not implemented")
