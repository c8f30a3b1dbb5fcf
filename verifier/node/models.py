"""The models that a node serves: each Profile from the chain, its manifest, and a warm engine."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from verifier.engine.factory import engine_factory, vllm_factory
from verifier.engine.interface import EngineConfig, Request, Scorer, Weightless
from verifier.engine.remote.watched import WatchedScorer
from verifier.errors import BadInput, VerifierError
from verifier.files import read_bounded, write_file
from verifier.models.folder import verified_folder
from verifier.models.manifest import MAX_MANIFEST_BYTES
from verifier.models.profiles import ModelProfile, find_bundled, load_profile
from verifier.network.chain.client import Chain
from verifier.network.chain.views import ProfileState
from verifier.network.manifests import fetch_manifest
from verifier.node.logs import event
from verifier.node.reporting.heartbeat import LoadedModel
from verifier.node.settings import ServedProfile, Settings
from verifier.node.waiting import Background, in_own_thread, persist
from verifier.protocol.profile import Profile
from verifier.task.pipeline import Verifier

Key = tuple[bytes, int]  # model id, Profile version
Engines = Callable[[ModelProfile, EngineConfig], Scorer]  # gives a WatchedScorer


async def registered_profile(chain: Chain, key: Key) -> ProfileState:
    if state := await chain.profile(*key):
        return state
    raise BadInput(f"the chain has no Profile version {key[1]} of model {key[0].hex()}")


async def resolve_profile(settings: Settings, chain: Chain, served: ServedProfile) -> ModelProfile:
    """The chain's Profile, with a manifest that hashes to what the chain says."""
    state = await registered_profile(chain, served.key)
    if local := await asyncio.to_thread(_local_manifest, served, state.manifest_hash):
        return replace(local, profile=state.profile, model_dir=served.model_dir or local.model_dir)
    kept = settings.state_dir / "manifests" / f"{state.manifest_hash.hex()}.json"
    if kept.exists():
        data = read_bounded(kept, MAX_MANIFEST_BYTES)
    else:
        data = await fetch_manifest(
            state.manifest_hash, [state.manifest_uri], ipfs_gateway=settings.ipfs_gateway
        )
        with suppress(OSError):
            write_file(kept, data, durable=True)
    return ModelProfile(state.profile, data, model_dir=served.model_dir)


def _local_manifest(served: ServedProfile, wanted_hash: bytes) -> ModelProfile | None:
    """The one that the settings name, or else a bundled one. The hash makes either as good as the other."""
    if not served.manifest:
        return find_bundled(wanted_hash)
    try:
        named = load_profile(served.manifest)
        if named.profile.manifest_hash != wanted_hash:
            raise BadInput(f"the manifest in {served.manifest} is not the one that the chain's Profile names")
    except VerifierError as error:
        if not (bundled := find_bundled(wanted_hash)):
            raise
        event("using the bundled manifest", logging.WARNING, model=bundled.name, error=str(error))
        return bundled
    return named


def configured_engine(settings: Settings, model: ModelProfile, config: EngineConfig) -> Scorer:
    """Never in the node's own process, which must outlive a device fault."""
    chosen = settings.engine
    if chosen.kind == "vllm":
        return vllm_factory(chosen.url, model.name, supervised=True)(config)
    kind = "ray" if chosen.kind == "ray" else "supervised"
    build = engine_factory(
        kind, partial(verified_folder, model), address=chosen.ray_address, replicas=chosen.replicas
    )
    names = "batch_tokens", "prefix_cache_bytes", "weight_memory", "fp8_scales"
    return build(replace(config, **{name: getattr(chosen, name) for name in names}))


def _describe(name: str, engine: WatchedScorer) -> LoadedModel:
    info = engine.info
    return LoadedModel(
        name=name,
        memory=str(info.memory) if info.memory else None,
        context_length=info.context_length,
        longest_task=info.longest_task,
        tokens_per_second=engine.tokens_per_second,
    )


class Models:
    """Hands are raised only for the configured Profiles, but a duty on any other is still served."""

    def __init__(
        self, settings: Settings, chain: Chain, background: Background, engines: Engines | None
    ) -> None:
        self.configured = {served.key: served for served in settings.profiles}
        self._settings, self._chain, self._background = settings, chain, background
        self._engines = engines or partial(configured_engine, settings)
        self._profiles: dict[Key, Profile] = {}
        self._failures: dict[Key, str] = {}
        self._verifiers: dict[Key, Verifier] = {}
        self._loads: dict[Key, asyncio.Task[None]] = {}

    @property
    def problem(self) -> str | None:
        """Why no configured model could take a Task now."""
        if any(map(self.engine, self.configured)):
            return None
        failures = "; ".join(self._failures.values())
        return f"no model could be loaded: {failures}" if failures else "no model is warm"

    async def profile(self, key: Key) -> Profile:
        """From the chain alone, so no local file can keep it from a duty."""
        if key not in self._profiles:
            self._profiles[key] = (await registered_profile(self._chain, key)).profile
        return self._profiles[key]

    async def verifier(self, key: Key) -> Verifier:
        """It needs the manifest. Its model may not be loaded yet."""
        if key not in self._verifiers:
            served = self.configured.get(key) or ServedProfile(model_id=key[0], version=key[1])
            model = await resolve_profile(self._settings, self._chain, served)
            chosen, build = self._settings.engine, partial(self._engines, model)
            engine = build if chosen.needs_weights else Weightless(build)
            verifier = Verifier(model, model_dir=served.model_dir, device=chosen.device, engine=engine)
            self._verifiers.setdefault(key, verifier)
        return self._verifiers[key]

    def load(self, key: Key) -> asyncio.Task[None]:
        """Done once a request can be submitted, which is before the engine is warm."""
        if key not in self._loads:
            load = persist(partial(self.load_once, key), "loading the model", on=Exception, longest_pause=30)
            self._loads[key] = self._background.start(load)
        return self._loads[key]

    async def load_once(self, key: Key) -> None:
        try:
            verifier = await self.verifier(key)
            event("loading the model", model=verifier.model.name)
            # In this order, so that the engine's process loads while this one reads the tokenizer.
            *_, info = await in_own_thread(lambda: (verifier.scorer, verifier.assessor, verifier.scorer.info))
        except Exception as error:
            self._failures[key] = str(error)
            raise
        self._failures.pop(key, None)
        event(
            "model loaded",
            model=verifier.model.name,
            stack=info.stack,
            memory=info.memory and str(info.memory),
        )

    async def score_a_token(self, key: Key) -> None:
        """The least request there is, behind any duty's. It marks the time that a start takes."""
        ids = np.zeros(1, np.uint32)
        await asyncio.wrap_future(self._verifiers[key].scorer.submit(Request(ids, ids, 1, deadline=2**62)))

    def is_loaded(self, key: Key) -> bool:
        return key in self._loads and self._loads[key].done()

    def engine(self, key: Key) -> WatchedScorer | None:
        """None unless a request would begin now, on a warm model."""
        if not self.is_loaded(key):
            return None
        scorer = cast(WatchedScorer, self._verifiers[key].scorer)
        return scorer if scorer.ready else None

    async def when_warm(self, key: Key) -> LoadedModel:
        verifier = self._verifiers[key]
        scorer = cast(WatchedScorer, verifier.scorer)
        await in_own_thread(scorer.wait_ready)
        return _describe(verifier.model.name, scorer)

    def loaded(self) -> list[LoadedModel]:
        return [
            _describe(self._verifiers[key].model.name, engine)
            for key in self.configured
            if (engine := self.engine(key))
        ]

    def close(self) -> None:
        for verifier in self._verifiers.values():
            verifier.close()
