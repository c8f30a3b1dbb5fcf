"""A Profile for a model with random weights, and Tasks committed as a Worker would."""

import json
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verifier.bench.workloads import Sequence
from verifier.devnet.commit import Generation, commit_task
from verifier.engine.interface import Ids, Scores
from verifier.engine.model.architecture import Config
from verifier.models.build import build_profile
from verifier.models.profiles import ModelProfile
from verifier.protocol.generation import FinishReason
from verifier.protocol.values import Values
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier

TESTNET_TOP_K = 20


def stand_in_profile(folder: Path, shape: Config) -> ModelProfile:
    """Write a model folder that has a word for every token, and no weights."""
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocabulary = {word: index for index, word in enumerate(islice(words, shape["vocab_size"]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=next(iter(vocabulary))))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(shape | {"eos_token_id": 0}))
    save_file({}, folder / "model.safetensors")
    return build_profile(str(folder), top_k=TESTNET_TOP_K)


def made_up_scores(output: Ids, top_k: int, vocab_size: int) -> Scores:
    """Legal values with each emitted token on top. What they say does not change the time they take."""
    top_ids = ((output[:, None] + np.arange(top_k)) % vocab_size).astype(np.uint32)
    top = -np.random.default_rng(0).uniform(0.5, 1, (len(output), top_k)).cumsum(1).astype(np.float32)
    return Scores(top[:, 0], np.ones(len(output), np.uint32), top_ids, top)


def commit(verifier: Verifier, sequence: Sequence) -> TaskData:
    prompt, output = sequence
    profile = verifier.model.profile
    claimed = made_up_scores(output, profile.required_top_k, verifier.scorer.info.vocab_size)
    values = Values.from_logprobs(
        output,
        claimed.logprob,
        claimed.rank,
        claimed.top_ids,
        claimed.top_logprob,
        np.zeros(len(output), bool),
    )
    generation = Generation(
        input=verifier.tokenizer.decode(prompt).encode(),
        prompt_ids=prompt,
        generated_ids=output,
        values=values,
        output=verifier.tokenizer.output_text(output).encode(),
        finish_reason=FinishReason.MAX_OUTPUT_TOKENS,
        max_output_tokens=len(output),
        is_chat=False,
    )
    return commit_task(generation, profile)
