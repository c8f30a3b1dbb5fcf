"""Test data that other people wrote. It lives in ../shared, beside the checkout."""

import gzip
import json
from functools import cache
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
TRANSCRIPTS = "transcripts/smollm2-135m.jsonl.gz"


def shared_path(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not beside this checkout", allow_module_level=True)
    return path


@cache
def vectors(name):
    return json.loads(shared_path(f"protocol/vectors/{name}.json").read_bytes())


@cache
def transcripts():
    with gzip.open(shared_path(TRANSCRIPTS), "rt") as lines:
        return [json.loads(line) for line in lines]
