"""CUDA's operators on host tensors, where the CPU's are missing, differ, or are slow."""

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from tests.pretend_gpu.state import card

HALVES = (torch.float16, torch.bfloat16)


def compute(func, args, kwargs):
    own = OWN.get(func.overloadpacket.__name__.removeprefix("_"))
    return own(func, *args, **kwargs) if own else func(*args, **kwargs)


def _product(func, *args, out=None, **kwargs):
    """It sums in fp32. With TF32 allowed, fp32 factors keep 10 bits."""
    dtype = args[0].dtype
    if any(tensor.dtype != dtype for tensor in args) or (out is not None and out.dtype != dtype):
        raise RuntimeError(f"expected the operands of {func} to have the same dtype")
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = [*args[:-2], *((factor.contiguous().view(torch.int32) & ~0x1FFF).view(dtype) for factor in args[-2:])]
    name = func.overloadpacket.__name__
    result = getattr(torch, name.rstrip("_"))(*(t.float() if dtype in HALVES else t for t in args), **kwargs).to(dtype)
    out = args[0] if name.endswith("_") else out
    return result if out is None else out.copy_(result)


def _softmax(func, values, dim, widens):
    return func(values.float() if widens else values, dim, False)


def _softmax_backward(func, gradient, output, dim, dtype):
    return func(gradient, output, dim, gradient.dtype).to(dtype)


def _attention(query, key, value, bias, window, scale):
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    behind = torch.arange(query.shape[-2])[:, None] - torch.arange(key.shape[-2])
    for sign, reach in zip((1, -1), window or (-1, -1), strict=True):
        scores = scores.masked_fill(sign * behind > reach, -torch.inf) if reach >= 0 else scores
    return ((scores if bias is None else scores + bias).softmax(-1) @ value.float()).to(query.dtype)


def _gradients(function, gradient, *inputs):
    """Inside an operator, autograd is off."""
    with _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return [found.contiguous() for found in torch.autograd.grad(function(*leaves), leaves, gradient)]


def _efficient(func, query, key, value, bias, keeps_sums, dropout=0.0, causal=False, scale=None):
    """Only Trainer asks for its dropout, and only to be counted, so there is none."""
    out = _attention(query, key, value, bias, (-1, 0) if causal else None, scale)
    return out, torch.zeros(0), torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def _efficient_backward(func, gradient, query, key, value, bias, *rest, scale=None):
    wanted, causal = (*rest, False)[5:7]
    inputs = (query, key, value, bias)[: 3 + wanted[3]]
    found = _gradients(
        lambda *own: _attention(*(*own, bias)[:4], (-1, 0) if causal else None, scale), gradient, *inputs
    )
    return (*found, None)[:4]


def _by_rows(query, key, value, q_bounds, k_bounds, scale, window):
    if card.capability < (8, 0) or not query.dtype == key.dtype == value.dtype in HALVES:
        raise RuntimeError("FlashAttention needs Ampere, and one type of half precision")
    cuts = [(query, q_bounds), (key, k_bounds), (value, k_bounds)]
    rows = zip(*(packed.transpose(0, 1).split(bounds.diff().tolist(), 1) for packed, bounds in cuts), strict=True)
    return torch.cat([_attention(*row, None, window, scale) for row in rows], 1).transpose(0, 1).contiguous()


def _varlen(func, query, key, value, q_bounds, k_bounds, q_most, k_most, causal=False, scale=None, window=None, *rest):
    assert q_bounds.diff().max() <= q_most and k_bounds.diff().max() <= k_most
    out = _by_rows(query, key, value, q_bounds, k_bounds, scale, window)
    return out, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(func, gradient, query, key, value, out, sums, q_bounds, k_bounds, *rest):
    scale, window = (*rest, None, None)[4:6]
    return tuple(
        _gradients(lambda *own: _by_rows(*own, q_bounds, k_bounds, scale, window), gradient, query, key, value)
    )


def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One launch each way, as on a real card. A CPU build would spell it out."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if key.shape[-3] != query.shape[-3]:
        key, value = (grid.repeat_interleave(query.shape[-3] // grid.shape[-3], -3) for grid in (key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), torch.finfo(query.dtype).min))
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


OWN = {
    **dict.fromkeys(["mm", "bmm", "addmm", "addmm_", "baddbmm"], _product),
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["softmax_backward_data", "log_softmax_backward_data"], _softmax_backward),
    "scaled_dot_product_efficient_attention": _efficient,
    "scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "varlen_attn": _varlen,
    "varlen_attn_backward": _varlen_backward,
}


def plain_sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """As on a Mac in training."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
