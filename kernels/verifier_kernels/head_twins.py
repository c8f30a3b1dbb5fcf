"""The head's reductions in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 128  # the best k logits lie in the k groups with the largest maxima
CACHED_LOGITS = 100_000  # as many as one core's cache holds through several passes in float32


def _padded(logits: Tensor) -> Tensor:
    missing = -logits.shape[1] % GROUP
    return pad(logits, (0, missing), value=-torch.inf) if missing else logits


def _rows_at_once(logits: Tensor) -> int:
    if logits.is_cuda:
        return len(logits)
    return max(1, CACHED_LOGITS * torch.get_num_threads() // logits.shape[1])


def _sums(x: Tensor) -> Tensor:
    # In two steps, because threads would share out the sum of a lone row and change its bits.
    return x.view(len(x), 8, -1).sum(2).sum(1)


def _best(values: Tensor, ids: Tensor, k: int) -> Tensor:
    """The places of the k largest values of each row, with the lowest id first among equals."""
    bits = (values.float() + 0.0).view(torch.int32)  # adding zero turns -0 into +0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((ordered.long() << 32) - ids).topk(k).indices


def rank_logits(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's k best logits in float32, their ids (the lowest first among equals), and log(sum(exp(x - best)))."""
    logits = _padded(logits)
    step = _rows_at_once(logits)
    maxima, sums = [], []
    for part in logits.split(step):
        x = part.to(torch.float32, copy=True)
        maxima.append(x.view(len(x), -1, GROUP).amax(2))
        sums.append(_sums(x.sub_(maxima[-1].amax(1, keepdim=True)).exp_()))
    count = logits.shape[1] // GROUP
    groups = _best(torch.cat(maxima), torch.arange(count, device=logits.device), min(k, count))
    ids = (groups[..., None] * GROUP + torch.arange(GROUP, device=logits.device)).flatten(1)
    candidates = logits.gather(1, ids)
    places = _best(candidates, ids, k)
    return candidates.gather(1, places).float(), ids.gather(1, places).int(), torch.cat(sums).log()


def weigh_logits(logits: Tensor, emitted: Tensor, best: Tensor, temperature: float) -> Tensor:
    """[rows, 4]: sums of exp((x - best) / temperature) over all logits, those below the emitted logit and
    those above it; then how many are above it."""
    logits = _padded(logits)
    step = _rows_at_once(logits)
    rows = []
    for part, own, top in zip(logits.split(step), emitted.split(step), best.split(step), strict=True):
        x = part.float()
        weights = (x - top[:, None]).div_(temperature).exp_()
        mask = torch.empty_like(x)
        below = _sums(torch.lt(x, own[:, None], out=mask).mul_(weights))
        count = _sums(torch.gt(x, own[:, None], out=mask))
        rows.append(torch.stack([_sums(weights), below, _sums(mask.mul_(weights)), count], 1))
    return torch.cat(rows)
