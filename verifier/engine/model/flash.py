"""Attention on CUDA: FlashAttention within a tile of positions, and cuDNN for the keys before it.

cuDNN is twice as fast on long sequences, but builds a plan for every new shape. The split depends on
position alone, so a chunk or a cached prefix changes no bit, and the few shapes are all planned at start.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from verifier.engine.model.architecture import Architecture
from verifier.engine.model.attention import NO_TILES, keys_in_tile
from verifier.engine.model.batch import Inputs, Piece
from verifier.engine.model.trial import TrialFailed, attempt, require_close
from verifier_kernels.operations import Operations

TILE = 2048  # enough queries to fill an H100 in three even waves


def flash(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, longest: int
) -> tuple[Tensor, Tensor]:
    """Packed causal attention, each sequence's queries being its last positions; and lse [heads, rows]."""
    longest = max(longest, 2)  # told of a single query, it takes a decoding path with other bits
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, query_bounds, key_bounds, longest, longest, 0.0, True, False
    )
    return out, lse


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Attention with no mask, over [positions, heads, size]; and lse [heads, rows]."""
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads_first, None, True)
    return out[0].transpose(0, 1), lse.reshape(q.shape[1], len(q))


def spans(stop: int) -> Iterator[slice]:
    """Positions below `stop` as runs whose lengths are powers of two, the longest first."""
    start = 0
    while start < stop:
        length = 1 << (stop - start).bit_length() - 1
        yield slice(start, start + length)
        start += length


class FlashAttention:
    def __init__(self, ops: Operations, tile: int = NO_TILES, query_sizes: tuple[int, ...] = ()) -> None:
        """`query_sizes` are the row counts that cuDNN is given, in rising order up to the tile."""
        self.name = "flash+cudnn" if query_sizes else "flash"
        self.tile, self._query_sizes, self._ops = tile, query_sizes, ops

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        keys, values = keys_in_tile(kv, inputs.batch, layer)
        out, lse = flash(q, keys, values, inputs.query_bounds, inputs.key_bounds, inputs.batch.longest_piece)
        for piece in inputs.batch.pieces:
            if piece.tile_start:
                self._add_far_keys(q[piece.rows], out[piece.rows], lse[:, piece.rows], piece, layer)
        return out

    def _add_far_keys(self, q: Tensor, out: Tensor, lse: Tensor, piece: Piece, layer: int) -> None:
        assert piece.segment.history is not None
        keys, values = piece.segment.history[layer]
        size = next(size for size in self._query_sizes if size >= len(q))
        if size > len(q):
            q = torch.nn.functional.pad(q, (0, 0, 0, 0, 0, size - len(q)))
        # The shortest run first, so that the largest share is rounded the fewest times.
        for span in reversed(list(spans(piece.tile_start))):
            lse = self._ops.merge_attention(out, lse, *cudnn(q, keys[span], values[span]))


def choose_flash(
    ops: Operations, shape: Architecture, device: torch.device, dtype: torch.dtype, tile: int = TILE
) -> FlashAttention:
    """Plan cuDNN's shapes, and use it only if it agrees with FlashAttention on this machine."""
    if shape.context_length <= tile:
        return FlashAttention(ops)
    sizes = attempt("cuDNN attention", lambda: _try_cudnn(ops, shape, device, dtype, tile))
    return FlashAttention(ops, tile, sizes) if sizes else FlashAttention(ops)


def _try_cudnn(
    ops: Operations, shape: Architecture, device: torch.device, dtype: torch.dtype, tile: int
) -> tuple[int, ...]:
    """The query sizes that give the same bits as a whole tile, for every run of keys."""
    generator = torch.Generator(device).manual_seed(0)
    longest = max(2 * tile, next(spans(shape.context_length - 1)).stop)
    q, keys, values = (
        torch.randn(rows, heads, shape.head_size, generator=generator, device=device, dtype=dtype)
        for rows, heads in ((tile, shape.heads), (longest, shape.kv_heads), (longest, shape.kv_heads))
    )
    one, two = (torch.arange(2, dtype=torch.int32, device=device) * tiles * tile for tiles in (1, 2))
    expected, _ = flash(q, keys[: 2 * tile], values[: 2 * tile], one, two, 2 * tile)
    out, lse = flash(q, keys[tile : 2 * tile], values[tile : 2 * tile], one, one, tile)
    if lse.shape != (shape.heads, tile):
        raise TrialFailed(f"FlashAttention's log-sum-exp has shape {list(lse.shape)}")
    ops.merge_attention(out, lse, *cudnn(q, keys[:tile], values[:tile]))
    require_close(out, expected, "FlashAttention")

    sizes, moved = {tile // 16, tile // 4, tile}, q.roll(1, 0)  # a cut moves a query to another row
    for length in (tile << power for power in range((longest // tile).bit_length())):
        whole, whole_lse = cudnn(q, keys[:length], values[:length])
        whole, whole_lse = whole.roll(1, 0), whole_lse.roll(1, 1)
        for size in sorted(sizes):
            part, part_lse = cudnn(moved[:size], keys[:length], values[:length])
            if not (torch.equal(part, whole[:size]) and torch.equal(part_lse, whole_lse[:, :size])):
                sizes.remove(size)
        if tile not in sizes:
            raise TrialFailed("a query's result depends on its row")
    return tuple(sorted(sizes))
