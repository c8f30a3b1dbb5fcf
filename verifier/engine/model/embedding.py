"""The embedding. A batch reads few of its rows, so it is the first thing to leave the device."""

import numpy as np
import torch
from torch import Tensor

from verifier.engine.device import upload
from verifier.engine.model.batch import Inputs
from verifier.engine.model.weights import Stored


class Embedding:
    def __init__(self, stored: Stored, dtype: torch.dtype) -> None:
        self.stored, self._dtype = stored, dtype
        self.table: Tensor | None = None  # on the device or the host; with none, rows are read from the file

    def forward(self, inputs: Inputs) -> Tensor:
        """[rows, hidden]"""
        device = inputs.tokens.device
        if self.table is not None and self.table.device == device:
            return self.table.index_select(0, inputs.tokens).to(self._dtype)
        ids, places = np.unique(inputs.batch.tokens, return_inverse=True)
        shape = len(ids), self.stored.shape[1]
        rows = torch.empty(shape, dtype=self.stored.dtype, pin_memory=device.type == "cuda")
        if self.table is not None:
            torch.index_select(self.table, 0, torch.from_numpy(ids), out=rows)
        else:
            self.stored.pick_into(rows, ids.tolist())
        [order] = upload([places], device)
        return rows.to(device, non_blocking=True).index_select(0, order).to(self._dtype)
