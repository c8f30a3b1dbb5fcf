"""Tasks on the devnet's tiny model."""

import subprocess
import sys
from dataclasses import replace

from support.values import random_values
from verifier.devnet.commit import Generation, commit_task
from verifier.protocol.generation import FinishReason


def made_up_generation(
    tokenizer, top_k, prompt_ids=(1, 2, 3), generated_ids=(40, 41, 42, 43, 44, 45), **changes
):
    """Well-formed, with values that come from no model."""
    generation = Generation(
        input=b"a raw prompt",
        prompt_ids=list(prompt_ids),
        generated_ids=list(generated_ids),
        values=random_values(0, generated_ids, top_k),
        output=tokenizer.output_text(list(generated_ids)).encode(),
        finish_reason=FinishReason.USER_STOP,
        max_output_tokens=4096,
        is_chat=False,
    )
    return replace(generation, **changes)


def made_up_task(verifier, **changes):
    profile = verifier.model.profile
    return commit_task(made_up_generation(verifier.tokenizer, profile.required_top_k, **changes), profile)


def run_verifier(*arguments, **options):
    """The command line, as its own process."""
    command = [sys.executable, "-m", "verifier", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
