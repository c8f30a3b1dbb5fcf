"""What our speed is compared with. Neither figure includes checking or hashing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from verifier.bench.timing import median_seconds
from verifier.bench.workloads import Sequence, count_tokens
from verifier.engine.architecture import Config, choose_dtype
from verifier.engine.decoder import Decoder
from verifier.engine.head import slice_rows
from verifier.engine.linear import Linear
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


class PlainTransformers:
    """One Task a call, then `log_softmax` and `topk`, on random unquantised weights of the same shape."""

    def __init__(self, config: Config, device: torch.device, top_k: int) -> None:
        from transformers import AutoModelForCausalLM

        from verifier.engine.fallback import transformers_config

        unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
        settings = transformers_config(unquantised).get_text_config()
        with device:
            self._model: Any = AutoModelForCausalLM.from_config(
                settings, dtype=choose_dtype(config, None)
            ).eval()
        self._device, self._top_k = device, top_k

    def rate(self, sequences: list[Sequence], repeats: int) -> float:
        def score_all() -> None:
            for sequence in sequences:
                self._score(sequence)

        return count_tokens(sequences) / median_seconds(score_all, self._device, repeats)

    @torch.inference_mode()
    def _score(self, sequence: Sequence) -> list[Tensor]:
        ids, first = (
            torch.from_numpy(np.concatenate(sequence).astype(np.int64)).to(self._device),
            len(sequence[0]),
        )
        logits = self._model(ids[None], use_cache=False).logits[0, first - 1 : -1]
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        return [x.cpu() for x in (logprobs.gather(1, ids[first:, None]), *logprobs.topk(self._top_k))]
