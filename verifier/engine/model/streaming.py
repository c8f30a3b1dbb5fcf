"""Weights that do not stay on the device. Each stage is fetched while the one before it is at work."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from verifier.engine.model.linear import Matrix
from verifier.engine.model.model import Stage, aligned, stage_bytes
from verifier.engine.model.weights import PINNED_CHUNK

SLOTS = 2


def slot_sizes(streamed: list[Stage]) -> list[int]:
    return [max(map(stage_bytes, streamed[slot::SLOTS])) for slot in range(min(SLOTS, len(streamed)))]


class Slot:
    def __init__(self, size: int, device: torch.device) -> None:
        self.raw = torch.empty(size, dtype=torch.uint8, device=device)
        self.stage: Stage | None = None  # what it holds once `filled` is done
        self.filled: Future[None] = Future()


class Streamer:
    """Streamed stages take turns in two slots. A matrix always lies at the same place in its slot, in the
    same form as a resident one, so the decoder cannot tell them apart."""

    def __init__(
        self, stages: list[Stage], streamed: list[Stage], on_host: list[Stage], device: torch.device
    ) -> None:
        """`on_host` are those of the streamed that a GPU fetches from host memory, and not from the files."""
        slots = [Slot(size, device) for size in slot_sizes(streamed)]
        self._slots = {stage[0]: slots[index % SLOTS] for index, stage in enumerate(streamed)}
        self._stages = {stage[0]: stage for stage in stages}
        self._upcoming: dict[Matrix, Stage] = {}  # the next streamed stage, in this pass or the next
        following = streamed[0] if streamed else None
        for stage in reversed(stages if following else []):
            assert following
            self._upcoming[stage[0]] = following
            following = stage if stage[0] in self._slots else following
        for stage in streamed:
            raw = self._slots[stage[0]].raw
            for matrix in stage:
                matrix.lay_into(raw)
                raw = raw[aligned(matrix.nbytes) :]
        self._device = device
        self._side = torch.cuda.Stream(device) if streamed and device.type == "cuda" else None
        self._host = {stage[0]: self._copy_to_host(stage) for stage in on_host}
        self._reader = ThreadPoolExecutor(1, "engine-weights")

    def bring(self, first: Matrix) -> None:
        """Call it with a stage's first matrix. The stage can then be used, until the next call."""
        slot = self._slots.get(first)
        if slot:
            self._request(self._stages[first])
        if (upcoming := self._upcoming.get(first)) and self._slots[upcoming[0]] is not slot:
            self._request(upcoming)
        if slot:
            if slot.filled.exception():
                slot.stage = None  # so that a batch which is tried again fetches it again
            slot.filled.result()

    def _request(self, stage: Stage) -> None:
        slot = self._slots[stage[0]]
        if slot.stage is not stage:
            # The slot's last user has been launched by now, but a GPU may not have run it yet.
            vacated = torch.cuda.current_stream().record_event() if self._side else None
            slot.stage, slot.filled = stage, self._reader.submit(self._fill, stage, vacated)

    @torch.inference_mode()
    def _fill(self, stage: Stage, vacated: torch.cuda.Event | None) -> None:
        if not (self._side and vacated):
            return self._load(stage)
        torch.cuda.set_device(self._device)  # or this thread would start a context on the first GPU
        with torch.cuda.stream(self._side):
            vacated.synchronize()
            self._load(stage)
            return self._side.synchronize()

    def _load(self, stage: Stage) -> None:
        if chunks := self._host.get(stage[0]):
            for part, chunk in zip(self._chunks(stage), chunks, strict=True):
                part.copy_(chunk, non_blocking=True)
        else:
            for matrix in stage:
                matrix.load()

    def _copy_to_host(self, stage: Stage) -> list[Tensor]:
        """By way of the device, which is where weights are rounded again."""
        for matrix in stage:
            matrix.load()
        return [
            torch.empty(len(part), dtype=torch.uint8, pin_memory=True).copy_(part)
            for part in self._chunks(stage)
        ]

    def _chunks(self, stage: Stage) -> tuple[Tensor, ...]:
        return torch.split(self._slots[stage[0]].raw[: stage_bytes(stage)], PINNED_CHUNK)
