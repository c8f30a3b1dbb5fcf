"""Recompute a receipt's roots and commitment from llms.txt alone. Usage: python from_llms_txt.py RECEIPT"""

# ruff: noqa: E731, E501
# fmt: off
import json
import math
import struct
import sys
from hashlib import sha256
from pathlib import Path

u32, u64, i64 = (struct.Struct(kind).pack for kind in (">I", ">Q", ">q"))
raw = lambda item: item.encode() if isinstance(item, str) else item
F = lambda *items: b"".join(u64(len(raw(item))) + raw(item) for item in items)
HF = lambda *items: sha256(F(*items)).digest()
h32 = lambda text: bytes.fromhex(text.removeprefix("0x"))
opt = lambda number: b"\0" if number is None else b"\1" + F(u32(number))
fp = lambda number: math.floor(number * 1e6 + 0.5)
BECH32 = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
addr = lambda text: int("".join(f"{BECH32.index(letter):05b}" for letter in text[9:-6]), 2).to_bytes(20)
receipt = json.loads(Path(sys.argv[1], "receipt.json").read_text())
task, profile, data = receipt["task"], receipt["profile"], Path(sys.argv[1], "values.safetensors").read_bytes()
vp, K, start = profile["verification_profile"], profile["required_top_k"], 8 + int.from_bytes(data[:8], "little")
A = {}
for name, entry in json.loads(data[8:start]).items():
    first, last = (start + offset for offset in entry["data_offsets"])
    A[name] = [x for (x,) in struct.iter_unpack("<q" if entry["dtype"] == "I64" else "B", data[first:last])]
top = lambda side, i: {A[side + "top_ids"][j]: A[side + "top_logprob_fp"][j] for j in range(i * K, i * K + K)}


def merkle(domain, leaf):
    step = lambda kind, body: sha256(raw(f"TRUEOPEN_MERKLE_{kind}_V1") + u32(len(domain)) + raw(domain) + body)
    level = [step("LEAF", leaf(i)).digest() for i in range(len(A["rank"]))] or [step("EMPTY", b"").digest()]
    while len(level) > 1:
        pairs = [b"".join(level[i : i + 2]) for i in range(0, len(level), 2)]
        level = [step("NODE", pair).digest() if len(pair) == 64 else pair for pair in pairs]
    return level[0]


def value_leaf(who, side, owner, wrap, i):
    token, logprob, rank, missing, finite = (A[side + name][i] for name in NAMES)
    listed = [F(u32(t), i64(x)) for t, x in top(side, i).items() if finite]
    row = u32(i), u32(token), i64(logprob), u32(rank), wrap(F(u32(len(listed)), *listed))
    return HF(f"TRUEOPEN_PREFILL_{who}_VALUE_LEAF_V1", u32(1), F(*owner, *row, bytes([missing]), bytes([finite])))


def metric_leaf(i):
    finite, missing = A["finite"][i] & A["worker_finite"][i], A["missing"][i] | A["worker_missing"][i]
    w, v, wr, vr = (finite * A[side + name][i] for name in ("logprob_fp", "rank") for side in ("worker_", ""))
    p, q = ({t: math.exp(x / 1e6) for t, x in top(side, i).items()} for side in ("worker_", ""))
    p, q = ({t: x / sum(side.values()) for t, x in side.items()} for side in (p, q))
    js = sum(0.5 * x * math.log(2 * x / (x + b.get(t, 0))) for a, b in ((p, q), (q, p)) for t, x in a.items())
    ratios = (fp(len(p.keys() & q.keys()) / len(p | q)), fp(js)) if finite else (None, None)
    numbers = i64(w), i64(v), u64(abs(w - v)), u32(wr), u32(vr), i64((vr or K + 1) - (wr or K + 1))
    flags = bytes([missing]), bytes([finite])
    items = u32(i), u32(A["token_ids"][i]), u32(K), *numbers, *map(opt, ratios), *flags, value_root
    return HF("TRUEOPEN_PREFILL_TOKEN_METRIC_LEAF_V3", u32(1), F(*BINDING, *items))


NAMES = "token_ids", "logprob_fp", "rank", "missing", "finite"
TASK = receipt["chain_id"], h32(receipt["task_id"]), h32(receipt["task_hash"])
SCOPE, WORKER = (*TASK, u32(receipt["verify_round"]), addr(receipt["verifier_address"])), addr(task["worker_address"])
BINDING = *SCOPE[:4], h32(profile["model_id"]), u32(profile["profile_version"]), vp["judgment_function_version"]
BINDING += vp["canonical_encoding_version"], h32(vp["evidence_schema_hash"]), vp["metric_aggregate_proof_version"]
BINDING += h32(profile["tokenizer_hash"]), h32(task["generation_params_digest"])
hashed = lambda listed: HF("TRUEOPEN_PREFILL_VERIFIER_TOPK_V1", listed)
value_root = merkle("TRUEOPEN_PREFILL_VERIFIER_VALUE_ROOT_V1", lambda i: value_leaf("VERIFIER", "", SCOPE, hashed, i))
theirs = lambda i: value_leaf("WORKER", "worker_", (*TASK, WORKER), bytes, i)
size = u64(task["required_evidence_commitments"][0]["encoded_size_bytes"])
opening = h32(task["evidence_schema_hash"]), merkle("TRUEOPEN_PREFILL_WORKER_VALUE_ROOT_V1", theirs), size
print(value_root.hex(), HF("TRUEOPEN_RESULT_COMMITMENT_V3", *SCOPE, value_root, h32(receipt["salt"])).hex())
print(merkle("TRUEOPEN_PREFILL_TOKEN_METRIC_ROOT_V3", metric_leaf).hex())
print(HF("TRUEOPEN_WORKER_VALUE_COMMITMENT_V3", u32(3), *TASK, WORKER, *opening).hex())
