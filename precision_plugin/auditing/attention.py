"""Fused attention in fp32, for kernels that have no fp32 version or draw their own dropout.

It works on a block of queries at a time, so the whole score matrix is never built.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**24


def shadow_attention(
    named: dict[str, Any], results: tuple[Any, ...], read: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    """Return the shadow of the output, or for a backward op those of the three gradients.

    The kernel's dropout mask cannot be repeated. With dropout, the shadow is the real result plus
    the difference that the shadow's inputs make without it.
    """
    exact = _attend(named, read)
    if not named.get("dropout_p"):
        return [*exact]
    rounded = _attend(named, Tensor.float)
    return [
        None if real is None else real + (with_shadows - without)
        for real, with_shadows, without in zip(results, exact, rounded, strict=False)
    ]


def _attend(named: dict[str, Any], read: Callable[[Tensor], Tensor]) -> list[Tensor]:
    query, key, value = (read(named[name]) for name in ("query", "key", "value"))
    mask = named.get("attn_mask", named.get("attn_bias"))
    upstream = named.get("grad_out", named.get("grad_out_"))
    scale = named.get("scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    blocks = _weights(query, key, mask, scale, bool(named.get("is_causal")), read)
    if upstream is None:
        return [torch.cat([weights @ value for _, weights in blocks], -2)]

    upstream = read(upstream)
    for_query, for_key, for_value = map(torch.zeros_like, (query, key, value))
    for rows, weights in blocks:
        for_value += weights.mT @ upstream[..., rows, :]
        for_scores = upstream[..., rows, :] @ value.mT
        for_scores -= (for_scores * weights).sum(-1, keepdim=True)
        for_scores *= weights
        for_query[..., rows, :] = for_scores @ key * scale
        for_key += for_scores.mT @ query[..., rows, :] * scale
    return [for_query, *(each.unflatten(1, (-1, groups)).sum(2) for each in (for_key, for_value))]


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    read: Callable[[Tensor], Tensor],
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of queries with its attention weights."""
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(_SCORES_AT_ONCE // (query.shape[:-2].numel() * keys), 1)
    positions = torch.arange(max(queries, keys), device=query.device)
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        scores = query[..., rows, :] * scale @ key.mT
        if mask is not None:
            scores += read(mask if mask.shape[-2] == 1 else mask[..., rows, :])
        if causal:
            scores.masked_fill_(positions[:keys] > positions[rows, None], -math.inf)
        yield rows, torch.ops.aten._safe_softmax(scores, -1)
