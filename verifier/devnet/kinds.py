"""The ways in which the devnet's Worker can behave."""

from enum import StrEnum


class WorkerKind(StrEnum):
    HONEST = "honest"
    QUANTISED = "quantised"  # runs the model with 4-bit weights
    OTHER_MODEL = "other-model"  # runs another model, and reports that one's logprobs
    ALTERED_PROMPT = "altered-prompt"  # adds a system prompt of its own
    FORGED_TOKENS = "forged-tokens"  # takes the quantised model's tokens, and one honest prefill's logprobs
