"""The operator's transactions, checked against the chain before anyone is asked to confirm them."""

from dataclasses import dataclass

from google.protobuf.message import Message

from verifier.errors import BadInput
from verifier.network.chain import transactions
from verifier.network.chain.client import Chain
from verifier.network.errors import quote
from verifier.network.keystore import KeyProof
from verifier.protocol.signatures import account_address


@dataclass(frozen=True)
class Plan:
    message: Message
    summary: str
    facts: dict[str, object]


async def plan_registration(chain: Chain, operator: str, proof: KeyProof, amount: int) -> Plan:
    if proof.operator_address != operator:
        raise BadInput(f"the proof is for the operator {proof.operator_address}, but this key is {operator}")
    if not proof.is_valid():
        raise BadInput("the proof's signature is not valid; make it again with `verifier keys prove`")
    if (key := await chain.service_key(operator)) and key.is_active:
        raise BadInput(f"{operator} is already registered; `verifier operator top-up` adds to its bond")
    if amount < (least := (await chain.hub_params()).service_bond_min_initial):
        raise BadInput(f"the first bond must be at least {least:,}")
    service = account_address(proof.service_pubkey)
    return Plan(
        transactions.register_message(operator, proof.service_pubkey, proof.service_key_proof, amount),
        f"Register the service key {service} and bond {await _affordable(chain, operator, amount)}",
        {"service_address": service, "amount": amount},
    )


async def plan_top_up(chain: Chain, operator: str, amount: int) -> Plan:
    await _require_registered(chain, operator)
    summary = f"Add {await _affordable(chain, operator, amount)} to the bond"
    return Plan(transactions.top_up_message(operator, amount), summary, {"amount": amount})


async def plan_declaration(chain: Chain, operator: str, model_id: bytes) -> Plan:
    """An operator that is also a Worker for this model stays one."""
    await _require_registered(chain, operator)
    if not (model := await chain.model(model_id)):
        raise BadInput(f"the chain has no model {model_id.hex()}")
    declared = await chain.model_capability(operator, model_id)
    inference = bool(declared and declared.inference_capability)
    return Plan(
        transactions.declare_message(operator, model_id, inference=inference),
        f"Declare verification{' and inference' if inference else ''} of {quote(model.repo_id)}",
        {"model_id": model_id.hex()},
    )


async def _require_registered(chain: Chain, operator: str) -> None:
    if not await chain.bond(operator):
        raise BadInput(f"{operator} has no bond; run `verifier operator register` first")


async def _affordable(chain: Chain, operator: str, amount: int) -> str:
    denom = (await chain.hub_params()).business_denom
    if (balance := await chain.balance(operator, denom)) < amount:
        raise BadInput(f"{operator} holds {balance:,} {quote(denom)}, which is less than {amount:,}")
    return f"{amount:,} {quote(denom)}"
