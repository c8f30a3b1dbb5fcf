"""The ways in which the devnet's Worker can behave."""

from enum import StrEnum


class WorkerKind(StrEnum):
    HONEST = "honest"
    QUANTISED = "quantised"  # runs the model with 4-bit weights
    OTHER_MODEL = "other-model"  # runs another model, and reports that one's logprobs
    ALTERED_PROMPT = "altered-prompt"  # adds a system prompt of its own
    FORGED_TOKENS = "forged-tokens"  # takes the quantised model's tokens, and one honest prefill's logprobs


PROMPTS = (
    "Explain in two sentences why the sky is blue.",
    "Write a short poem about a lighthouse.",
    "Give me three tips for a good night's sleep.",
    "What does a hash function do?",
    "Describe how to make a cup of tea.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. Find its speed, step by step.",
    "Explique en français pourquoi les feuilles tombent en automne.",
    "Write a JSON object that describes a book, with five fields.",
    "Tell a short story about a robot that learns to garden.",
    "Compare renting a home with buying one.",
    "Write a polite email that moves a meeting to Friday.",
    "Write an SQL query for the five best customers, and explain it.",
    "Why did the Western Roman Empire fall?",
    "List ten animals, each with an unusual adjective.",
    "How do vaccines train the immune system?",
)
