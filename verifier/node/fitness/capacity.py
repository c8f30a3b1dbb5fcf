"""Whether a Task can be scored in time, as pure functions."""

_FETCH_BYTES_PER_SECOND = 5e6  # a slow Builder
_HOST_SECONDS_PER_TOKEN = 50e-6  # several times the measured cost of checking and hashing


def seconds_needed(tokens: int, queued_tokens: int, tokens_per_second: float, evidence_bytes: int) -> float:
    """From selection to a signed commit. Attention makes a long Task slower per token, up to about 3x."""
    weighted = tokens * (1 + tokens / 131_072) + queued_tokens
    fetching = evidence_bytes / _FETCH_BYTES_PER_SECOND
    return weighted / tokens_per_second + tokens * _HOST_SECONDS_PER_TOKEN + fetching


def has_time(needed_seconds: float, window_blocks: int, block_seconds: float) -> bool:
    """The work must fit half the commit window. The other half is for a retry, and for landing the commit."""
    return needed_seconds <= window_blocks * block_seconds / 2
