"""Recompute a receipt's roots and commitments from llms.txt alone. Usage: python from_llms_txt.py RECEIPT"""

# ruff: noqa: E731
import json
import struct
import sys
from hashlib import sha256
from math import exp, floor, inf, log
from pathlib import Path

u32, u64, i64, flag = (struct.Struct(code).pack for code in (">I", ">Q", ">q", "?"))
unhex = lambda text: bytes.fromhex(text.removeprefix("0x"))
F = lambda *items: b"".join(u64(len(item)) + item for item in items)
HF = lambda domain, *items: sha256(F(f"TRUEOPEN_{domain}".encode(), *items)).digest()
opt_fp = lambda x: b"\0" if x is None else b"\1" + F(u32(floor(x * 1e6 + 0.5)))
BECH32 = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
addr = lambda text: int("".join(f"{BECH32.index(c):05b}" for c in text[9:-6]), 2).to_bytes(20, "big")
receipt = json.loads(Path(sys.argv[1], "receipt.json").read_bytes())
task, profile = receipt["task"], receipt["profile"]
vp, K = profile["verification_profile"], profile["required_top_k"]
blob = Path(sys.argv[1], "values.safetensors").read_bytes()
start = 8 + int.from_bytes(blob[:8], "little")
data, header, CODES = memoryview(blob)[start:], json.loads(blob[8:start]), {"I64": "q", "U8": "B"}
A = {name: data[slice(*entry["data_offsets"])].cast(CODES[entry["dtype"]]) for name, entry in header.items()}
fields = lambda side, i: (A[side + name][i] for name in ("logprob_fp", "rank", "missing", "finite"))
top = lambda side, i: {A[side + "top_ids"][j]: A[side + "top_logprob_fp"][j] for j in range(i * K, i * K + K)}
mass = lambda listed: sum(exp(x / 1e6) if x <= 709_782_712 else inf for x in listed.values())  # exp's limit
shares = lambda listed: {t: exp(x / 1e6) / total for total in [mass(listed)] for t, x in listed.items()}
half = lambda a, b: sum(0.5 * p * log(2 * p / (p + b.get(t, 0))) for t, p in a.items() if p > 0)
both = lambda a, b: half(a, b) + half(b, a)
union_js = lambda a, b: both(shares(a), shares(b)) if 0 < mass(a) < inf and 0 < mass(b) < inf else 0.693147


def merkle(kind, version, items):
    tag = u32(len(domain := f"TRUEOPEN_PREFILL_{kind}_ROOT_{version}".encode())) + domain
    node = lambda role, *parts: sha256(b"TRUEOPEN_MERKLE_%s_V1" % role + tag + b"".join(parts)).digest()
    leaf = lambda i: node(b"LEAF", HF(f"PREFILL_{kind}_LEAF_{version}", u32(1), F(*items(i))))
    level = [leaf(i) for i in range(len(A["token_ids"]))] or [node(b"EMPTY")]
    while len(level) > 1:
        pairs = (level[i : i + 2] for i in range(0, len(level), 2))
        level = [node(b"NODE", *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return level[0]


def row(side, i, wrap):
    logprob, rank, missing, finite = fields(side, i)
    topk = wrap(F(u32(K), *(F(u32(t), i64(x)) for t, x in top(side, i).items())) if finite else F(u32(0)))
    return u32(i), u32(A[side + "token_ids"][i]), i64(logprob), u32(rank), topk, flag(missing), flag(finite)


def metrics(i):
    (w, w_rank, w_missing, w_finite), (v, v_rank, v_missing, v_finite) = fields("worker_", i), fields("", i)
    on, finite, a, b = vp["metrics"], w_finite and v_finite, top("worker_", i), top("", i)
    w, v = (w, v) if finite else (0, 0)
    w_rank, v_rank = (w_rank, v_rank) if finite and on["compare_rank_delta"] else (0, 0)
    jaccard = opt_fp(len(a.keys() & b.keys()) / len(a | b) if finite and on["compare_topk_jaccard"] else None)
    js = opt_fp(union_js(a, b) if finite and on["compare_union_js"] else None)
    logprobs, missing = (i64(w), i64(v), u64(abs(w - v))), w_missing or v_missing
    ranks = u32(w_rank), u32(v_rank), i64((v_rank or K + 1) - (w_rank or K + 1))
    return u32(i), u32(A["token_ids"][i]), u32(K), *logprobs, *ranks, jaccard, js, flag(missing), flag(finite)


TASK = receipt["chain_id"].encode(), unhex(receipt["task_id"]), unhex(receipt["task_hash"])
ROUND, WORKER = (*TASK, u32(receipt["verify_round"])), (*TASK, addr(task["worker_address"]))
SCOPE = *ROUND, addr(receipt["verifier_address"])
HEAD = *ROUND, unhex(profile["model_id"]), u32(profile["profile_version"])
HEAD += vp["judgment_function_version"].encode(), vp["canonical_encoding_version"].encode()
HEAD += unhex(vp["evidence_schema_hash"]), vp["metric_aggregate_proof_version"].encode()
HEAD += unhex(profile["tokenizer_hash"]), unhex(task["generation_params_digest"])
hashed = lambda topk: HF("PREFILL_VERIFIER_TOPK_V1", topk)
value_root = merkle("VERIFIER_VALUE", "V1", lambda i: (*SCOPE, *row("", i, hashed)))
commit_hash = HF("RESULT_COMMITMENT_V3", *SCOPE, value_root, unhex(receipt["salt"]))
metric_root = merkle("TOKEN_METRIC", "V3", lambda i: (*HEAD, *metrics(i), value_root))
worker_root = merkle("WORKER_VALUE", "V1", lambda i: (*WORKER, *row("worker_", i, bytes)))
schema, size = task["evidence_schema_hash"], task["required_evidence_commitments"][0]["encoded_size_bytes"]
worker_commitment = HF("WORKER_VALUE_COMMITMENT_V3", u32(3), *WORKER, unhex(schema), worker_root, u64(size))
print(value_root.hex(), commit_hash.hex(), metric_root.hex(), worker_commitment.hex())
