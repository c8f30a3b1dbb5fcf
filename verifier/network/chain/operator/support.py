"""Declaring that the operator verifies a model."""

from verifier.errors import BadInput
from verifier.network.chain import transactions
from verifier.network.chain.client import Chain
from verifier.network.chain.operator.plan import Plan, Position
from verifier.network.chain.views import Model
from verifier.network.errors import quote


async def plan_declaration(position: Position, wanted: bytes | str, *, wait: bool = False) -> Plan:
    """By the model's id or its repository. An operator that is also a Worker for it stays one."""
    bond, chain, epoch = position.require_bond(), position.chain, position.epoch
    position.require_not_banned()
    if not position.require_key().is_active:
        raise BadInput(
            "the service key is revoked; declare once `verifier operator rotate-key` has taken effect"
        )
    model = await _find(chain, wanted)
    name, facts = quote(model.repo_id), dict[str, object](model_id=model.model_id.hex())
    declared = await chain.model_capability(position.address, model.model_id)
    support = await chain.model_support(position.address, model.model_id)
    if declared and declared.verification_capability and support and support.is_fresh(epoch):
        lapses = position.when_epoch(support.support_fresh_until_epoch)
        return Plan(
            None, f"{name} is declared until {lapses}, and declaring again would not extend that", facts
        )

    least, not_before, traps = max(model.support_min_stake, 1), 0, []
    if bond.active_bond < least:
        raise BadInput(
            f"{name} needs a bond of {position.money(least)}; "
            f"add {least - bond.active_bond:,} with `verifier operator top-up`"
        )
    if bond.in_effect(epoch) < least:
        epoch, effective = bond.effective_bond_epoch, position.when_epoch(bond.effective_bond_epoch)
        if wait:
            not_before = position.hub.start_of(epoch)
        else:
            traps.append(
                f"The bond is paid, but not in effect until {effective}, and the chain refuses a "
                "declaration before that. Pass --wait to declare then."
            )
    inference = bool(declared and declared.inference_capability)
    lapses = position.when_epoch(epoch + position.hub.support_window_epochs)
    return Plan(
        transactions.declare_message(position.address, model.model_id, inference=inference),
        f"Declare verification{' and inference' if inference else ''} of {name}",
        facts,
        [f"It lapses at {lapses}, unless the node has served a duty, after which the node renews it."],
        traps,
        not_before=not_before,
    )


async def _find(chain: Chain, wanted: bytes | str) -> Model:
    if isinstance(wanted, bytes):
        if model := await chain.model(wanted):
            return model
        raise BadInput(f"the chain has no model {wanted.hex()}")
    models = await chain.models()
    matches = [model for model in models if model.repo_id.lower() == wanted.lower()]
    if len(matches) == 1:
        return matches[0]
    known = "; ".join(
        f"{quote(model.repo_id)} is {model.model_id.hex()}" for model in (matches or models)[:10]
    )
    raise BadInput(f"name one model by its repository, or by its id of 64 hex digits ({known or 'none'})")
