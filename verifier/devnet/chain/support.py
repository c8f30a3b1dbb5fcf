"""Declaring that a node serves a model, and keeping that fresh."""

from dataclasses import replace

from verifier.devnet.chain.hub import Confirmation, Hub, Node, Support
from verifier.devnet.chain.rules import Conflict, Effect, demand, found, no_effect
from verifier.network.chain.transactions import SupportConfirmation


def declare(hub: Hub, operator: str, model_id: bytes, *, inference: bool, verification: bool) -> Effect:
    """Declaring again while support is fresh renews nothing."""
    node, least = hub.living_node(operator), hub.params.service_bond_min_initial
    found(hub.models.get(model_id), f"model 0x{model_id.hex()}")
    demand(inference or verification, "at least one capability is required")
    demand(node.is_active, "service key is not active")
    bond = hub.effective_bond(node)
    demand(bond >= least, f"effective service bond {bond} is below the model's support_min_stake {least}")
    known = hub.fresh_support(node, model_id)
    keeps_role = verification or not (known and known.activated)
    demand(keeps_role, "the capability that activated the support cannot be dropped")
    support = replace(
        known or Support(inference, verification, hub.renewal), inference=inference, verification=verification
    )
    return lambda: node.support.update({model_id: support})


def confirm(hub: Hub, confirmation: SupportConfirmation) -> Effect:
    """A model that cannot be renewed is passed over without an error."""
    node, models = hub.living_node(confirmation.operator_address), confirmation.supported_models
    epoch, lifetime = confirmation.epoch_index, confirmation.expiry_height - hub.height
    demand(confirmation.chain_id == hub.params.chain_id, "chain_id does not match")
    demand(epoch == hub.epoch, f"epoch_index {epoch} is not the current epoch {hub.epoch}")
    demand(models and list(models) == sorted(set(models)), "supported_models must strictly ascend")
    demand(0 <= lifetime <= hub.params.max_service_material_expiry_blocks, "expiry_height is out of range")
    node.demand_signed(confirmation, confirmation.service_authorization_nonce)
    if node.confirmed and node.confirmed.epoch == epoch:
        is_same = node.confirmed.signature == confirmation.service_signature
        demand(is_same, "conflicting daily support confirmation", Conflict)
        return no_effect

    def apply() -> None:
        node.confirmed = Confirmation(epoch, hub.height, confirmation.service_signature)
        for model_id in models:
            renew(hub, node, model_id)

    return apply


def renew(hub: Hub, node: Node, model_id: bytes, *, activates: bool = False) -> None:
    support = hub.fresh_support(node, model_id)
    if support and (support.activated or activates):
        node.support[model_id] = replace(support, activated=True, fresh_until_epoch=hub.renewal)
