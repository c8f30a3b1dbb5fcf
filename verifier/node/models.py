"""The models that a node serves: each Profile from the chain, its manifest, and a warm engine."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from verifier.engine.factory import engine_factory
from verifier.engine.interface import EngineConfig, Scorer
from verifier.engine.remote.watched import WatchedScorer
from verifier.errors import BadInput
from verifier.files import read_bounded, write_file
from verifier.models.folder import verified_folder
from verifier.models.manifest import MAX_MANIFEST_BYTES
from verifier.models.profiles import ModelProfile, find_bundled, load_profile
from verifier.network.chain.client import Chain
from verifier.network.manifests import fetch_manifest
from verifier.node.logs import event
from verifier.node.settings import ServedProfile, Settings
from verifier.node.waiting import Background, in_own_thread, persist
from verifier.task.pipeline import Verifier

Key = tuple[bytes, int]  # model id, Profile version
Engines = Callable[[ModelProfile, EngineConfig], Scorer]  # gives a WatchedScorer


async def resolve_profile(settings: Settings, chain: Chain, served: ServedProfile) -> ModelProfile:
    """The chain's Profile, with a manifest that hashes to what the chain says."""
    state = await chain.profile(served.model_id, served.version)
    if state is None:
        raise BadInput(f"the chain has no Profile version {served.version} of model {served.model_id.hex()}")
    kept = settings.state_dir / "manifests" / f"{state.manifest_hash.hex()}.json"
    if local := load_profile(served.manifest) if served.manifest else find_bundled(state.manifest_hash):
        return replace(local, profile=state.profile, model_dir=served.model_dir or local.model_dir)
    if not kept.exists():
        data = await fetch_manifest(
            state.manifest_hash, [state.manifest_uri], ipfs_gateway=settings.ipfs_gateway
        )
        write_file(kept, data, durable=True)
    return ModelProfile(state.profile, read_bounded(kept, MAX_MANIFEST_BYTES), model_dir=served.model_dir)


def configured_engine(settings: Settings, model: ModelProfile, config: EngineConfig) -> Scorer:
    """Never in the node's own process, which must outlive a device fault."""
    chosen = settings.engine
    kind = "ray" if chosen.kind == "ray" else "supervised"
    build = engine_factory(
        kind, partial(verified_folder, model), address=chosen.ray_address, replicas=chosen.replicas
    )
    return build(
        replace(config, batch_tokens=chosen.batch_tokens, prefix_cache_bytes=chosen.prefix_cache_bytes)
    )


class Models:
    """Hands are raised only for the configured Profiles, but a duty on any other is still served."""

    def __init__(
        self, settings: Settings, chain: Chain, background: Background, engines: Engines | None
    ) -> None:
        self.configured = {(served.model_id, served.version): served for served in settings.profiles}
        self._settings, self._chain, self._background = settings, chain, background
        self._engines = engines or partial(configured_engine, settings)
        self._verifiers: dict[Key, Verifier] = {}
        self._loads: dict[Key, asyncio.Task[None]] = {}

    async def verifier(self, key: Key) -> Verifier:
        """Its Profile is enough to fetch and to reveal. Its model may not be loaded yet."""
        if key not in self._verifiers:
            served = self.configured.get(key) or ServedProfile(model_id=key[0], version=key[1])
            model = await resolve_profile(self._settings, self._chain, served)
            engine, device = partial(self._engines, model), self._settings.engine.device
            self._verifiers.setdefault(
                key, Verifier(model, model_dir=served.model_dir, device=device, engine=engine)
            )
        return self._verifiers[key]

    def load(self, key: Key) -> asyncio.Task[None]:
        if key not in self._loads:
            load = persist(partial(self._load, key), "loading the model", on=Exception, longest_pause=30)
            self._loads[key] = self._background.start(load)
        return self._loads[key]

    async def _load(self, key: Key) -> None:
        verifier = await self.verifier(key)
        event("loading the model", model=verifier.model.name)
        _, info = await in_own_thread(lambda: (verifier.assessor, verifier.scorer.info))
        event("model ready", model=verifier.model.name, stack=info.stack)

    def engine(self, key: Key) -> WatchedScorer | None:
        """None unless a request would begin now, on a warm model."""
        if key not in self._loads or not self._loads[key].done():
            return None
        scorer = cast(WatchedScorer, self._verifiers[key].scorer)
        return scorer if scorer.ready else None

    def close(self) -> None:
        for verifier in self._verifiers.values():
            verifier.close()
