"""What a run of the benchmark found. `--json` prints these fields."""

from dataclasses import dataclass, field

from verifier.bench.baseline import Setup
from verifier.bench.seeds import Replayed
from verifier.bench.server import Against


@dataclass
class Row:
    """Rates are medians in tokens/s, counting prompt and output. Ratios are medians of the turns' ratios."""

    workload: str
    tasks: int
    tokens: int
    ours: float
    computed_share: float  # of the tokens, which did not come from the prefix cache
    floor: float | None = None
    transformers: float | None = None
    vllm: float | None = None
    streamed: float | None = None
    # Our speed over each rival's, and that of streamed weights over resident ones.
    ratios: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, list[float]] = field(default_factory=dict)  # of every turn
    one_engine: float | None = None  # the in-process rate, when `ours` is that of another engine


@dataclass
class Largest:
    prompt_tokens: int
    output_tokens: int
    seconds: float
    peak_bytes: int  # of the device, weights and prefix cache included


@dataclass
class Streaming:
    resident_bytes: int
    streamed_bytes: int
    working_bytes: int
    same_roots: bool = True  # as with resident weights, for every Task that was timed


@dataclass
class Report:
    weights: str
    top_k: int
    threads: int
    stack: dict[str, str]
    replicas: int = 1
    rows: list[Row] = field(default_factory=list)
    multi_turn: Row | None = None
    small_task_ms: float = 0  # from submitting 64 + 64 tokens to the engine until its scores are back
    host_us_per_token: float = 0  # all but the model and its launches, for a generated token
    assessment_share: float | None = None  # what probes and draws add to chat's time
    seed_replay: dict[str, Replayed] = field(default_factory=dict)  # by the sampler that drew the tokens
    largest: Largest | None = None
    transformers_setup: Setup | None = None
    floor_libraries: list[str] = field(default_factory=list)
    against: Against | None = None
    streaming: Streaming | None = None
