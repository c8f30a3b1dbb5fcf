"""What our speed is compared with. Neither figure includes checking or hashing."""

from functools import partial

import numpy as np
import torch

from verifier.bench.timing import median_seconds
from verifier.bench.workloads import Sequence, Tokens, count_tokens
from verifier.engine.batching.head import slice_rows
from verifier.engine.device import use_kernel_cache
from verifier.engine.model.architecture import Config, choose_dtype
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.linear import Linear
from verifier_kernels.activation import Activation, Form, quantise


class Floor:
    """The model's own matmuls and nothing else, on full batches, with the head on output rows only."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, batch_tokens: int, repeats: int) -> None:
        def seconds_a_row(linears: list[Linear], rows: int) -> float:
            inputs = {}
            for width, form in {(linear.inputs, linear.form) for linear in linears}:
                x = torch.randn(rows, width, device=decoder.device, dtype=decoder.dtype)
                inputs[width, form] = Activation(x, *quantise(x)) if Form.QUANTISED in form else Activation(x)

            def multiply() -> None:
                for linear in linears:
                    linear(inputs[linear.inputs, linear.form])

            return median_seconds(multiply, decoder.device, repeats) / rows

        self._body = seconds_a_row(decoder.linears, batch_tokens)
        self._head = seconds_a_row([decoder.head], slice_rows(decoder.shape.vocab_size, decoder.device))

    def rate(self, sequences: list[Sequence]) -> float:
        tokens, outputs = count_tokens(sequences), sum(len(output) for _, output in sequences)
        return tokens / (tokens * self._body + outputs * self._head)


def plain_rates(
    config: Config, device: torch.device, top_k: int, workloads: list[str], repeats: int
) -> dict[str, float]:
    """Transformers, one Task a call, then `log_softmax` and `topk`, on random unquantised weights."""
    from transformers import AutoModelForCausalLM

    from verifier.engine.model.foreign import context_length, transformers_config

    unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
    settings = transformers_config(unquantised).get_text_config()
    if device.type == "cuda":
        from verifier_kernels.delta import pinned_rule

        torch.cuda.set_device(device)
        use_kernel_cache()
        pinned_rule()  # gives fla the settings that its autotuner would take a minute to find
    with device:
        model = AutoModelForCausalLM.from_config(settings, dtype=choose_dtype(config, None)).eval()
    tokens = Tokens(settings.vocab_size, context_length(settings), device.type == "cpu")

    @torch.inference_mode()
    def score(sequences: list[Sequence]) -> None:
        for prompt, output in sequences:
            ids = torch.from_numpy(np.concatenate([prompt, output]).astype(np.int64)).to(device)
            logits = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            for result in logprobs.gather(1, ids[len(prompt) :, None]), *logprobs.topk(top_k):
                result.cpu()

    rounds = {name: tokens.round(name) for name in workloads}
    return {
        name: count_tokens(sequences) / median_seconds(partial(score, sequences), device, repeats)
        for name, sequences in rounds.items()
    }
