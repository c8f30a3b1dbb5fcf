"""What honest servers do differently, as data. A newly found quirk belongs here.

The sources are vLLM's `v1/sample` and `entrypoints/openai`, SGLang's `layers/sampler.py` and `penaltylib`,
llama.cpp's `tools/server` and `common/common.h`, and Ollama's `api/types.go`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from verifier.protocol.generation import FinishReason


@dataclass(frozen=True)
class Server:
    name: str
    defaults: Mapping[str, float] = field(default_factory=dict)  # for the settings that a request omits
    repetition_in_prompt: bool = True  # whether that penalty counts the prompt's tokens
    penalty_window: int = 0  # if set, every penalty counts this many of the latest tokens, the prompt's too
    fingerprint: str | None = None  # if set, it is tried only for a response with this `system_fingerprint`


# Any of them may also take its defaults from the model's generation_config.json.
SERVERS = (
    Server("vLLM"),
    Server("SGLang", repetition_in_prompt=False),
    Server("llama.cpp", {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}, penalty_window=64),
    Server(
        "Ollama",
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
        penalty_window=64,
        fingerprint="fp_ollama",
    ),
)
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's and vLLM's limit on a completion that states none

# Requests

# Other names for a setting. The last that is present wins.
SYNONYMS = {
    "max_tokens": ("max_new_tokens", "n_predict", "max_completion_tokens"),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences",),
}
RANDOM_SEEDS = -1, 2**32 - 1  # llama.cpp draws a seed of its own for these
# Where a request gives a JSON schema, a regular expression or a list of choices for the answer.
SCHEMA_KEYS = "guided_json", "json_schema", "structured_outputs.json"
PATTERN_KEYS = "guided_regex", "regex", "structured_outputs.regex"
CHOICE_KEYS = "guided_choice", "structured_outputs.choice"
# Settings that we cannot follow, each with the value that turns it off. So do zero and an empty value.
UNFOLLOWED = {
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structured_outputs.grammar", "structural_tag")),
    **dict.fromkeys(("structured_outputs.structural_tag", "logits_processors", "custom_logit_processor")),
    **dict.fromkeys(("use_beam_search", "mirostat", "xtc_probability", "dry_multiplier", "dynatemp_range")),
    "typical_p": 1,
    "best_of": 1,
}

# Prompts

ROLE_ALIASES = {"developer": "system"}  # vLLM and llama.cpp, for templates that know no such role
# Template variables that a server's operator may set for every request.
TEMPLATE_SETTINGS = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "preserve_thinking": (False, True),
    "reasoning_effort": ("low", "medium", "high"),
}

# Answers

# What opens and closes a model's reasoning. The prompt may have opened it already.
REASONING_MARKS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
# What may stand around a tool call, besides tags and the tokenizer's added tokens.
CALL_MARKS = "[TOOL_CALLS]", "[ARGS]", "```json", "```", "functools"
ARGUMENT_KEYS = "arguments", "parameters"  # beside "name", in a call that is written as one JSON object
# A call that is written as tags: a pattern for its name and body, and one for each argument in the body.
TAGGED_CALLS = (
    (r"<function=([^<>\s]+)>(.*?)</function>", r"<parameter=([^<>\s]+)>(.*?)</parameter>"),
    (r"<tool_call>([\w.-]+)(.*?)</tool_call>", r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
STOPS = "stop", "tool_calls", "function_call", "eos", "end_turn", "word"  # the tokens say at what
FINISH_REASONS = {
    **dict.fromkeys(("length", "limit", "max_tokens", "model_length"), FinishReason.MAX_OUTPUT_TOKENS),
    "abort": FinishReason.USER_STOP,
}

# Logprobs

UNDERFLOW = -87.0  # float32 holds no smaller probability in full. SGLang writes -3.4e38 there, vLLM -9999
UNFINISHED_CHARACTER = 3  # tokens that llama.cpp leaves out, when the limit falls inside a character
