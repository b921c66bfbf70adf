"""Dense attention under an explicit mask. It shares no code with the package."""

import functools
import itertools
import math
import operator

import torch


@functools.lru_cache(maxsize=4096)
def window(query, length, kernel, stride, dilation, causal):
    """The keys that one query sees along one axis."""
    group = list(range(query % dilation, length, dilation))
    position, kernel = group.index(query), min(kernel, len(group))
    first_sharer = position - position % stride
    if causal:
        leader = min(first_sharer + stride - 1, len(group) - 1)
        return [key for key in group[max(leader - kernel + 1, 0) :] if key <= query]
    leader = min(first_sharer + stride // 2, len(group) - 1)
    start = min(range(len(group) - kernel + 1), key=lambda start: abs(start + kernel // 2 - leader))
    return group[start : start + kernel]


def neighborhood_mask(lengths, kernel_size, stride, dilation, is_causal):
    mask = torch.ones(1, 1)
    for length, *settings in zip(lengths, kernel_size, stride, dilation, is_causal, strict=True):
        on_axis = torch.zeros(length, length)
        for query in range(length):
            on_axis[query, window(query, length, *settings)] = 1
        mask = torch.kron(mask, on_axis)
    return mask.bool()


def dense_bias(bias, lengths, kernel_size, dilation):
    """[heads, queries, keys]; entries for hidden pairs are arbitrary."""
    coordinates = torch.tensor(list(itertools.product(*map(range, lengths))), device=bias.device)
    offsets = (coordinates[None] - coordinates[:, None]).unbind(-1)
    index = [(o // d + k - 1).clamp(0, 2 * k - 2) for o, k, d in zip(offsets, kernel_size, dilation, strict=True)]
    return _precise(bias)[(slice(None), *index)]


@functools.cache
def tile_order(canvas, tile):
    """Every (t, h, w), in the order in which they are stored."""
    tokens = itertools.product(*map(range, canvas))
    return sorted(tokens, key=lambda token: ([i // side for i, side in zip(token, tile, strict=True)], token))


def sliding_tile_mask(window, canvas, tile, text_length, length, rows=None):
    rows = torch.arange(length) if rows is None else rows
    tiles = torch.tensor(tile_order(canvas, tile)) // torch.tensor(tile)
    video = len(tiles)
    mask = torch.ones(len(rows), length, dtype=torch.bool)
    for axis, extent in enumerate(window):
        count, radius = math.ceil(canvas[axis] / tile[axis]), extent // 2
        if 2 * radius + 1 < count:
            center = tiles[rows[rows < video], axis].clamp(radius, count - 1 - radius)
            mask[rows < video, :video] &= (center[:, None] - tiles[None, :, axis]).abs() <= radius
    mask[:, video + text_length :] = False
    return mask


class _Rounded(torch.autograd.Function):
    """Rounds a value to one dtype, and its gradient to another."""

    @staticmethod
    def forward(x, dtype, grad_dtype):
        return x.to(dtype).to(x.dtype).clone()

    @staticmethod
    def setup_context(ctx, inputs, _):
        ctx.dtype = inputs[2]

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).to(grad.dtype), None, None


def _precise(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _FlashRoundings(torch.autograd.Function):
    """softmax(scores) @ v and its lse, rounded where FlashAttention rounds: the weights, and the saved output."""

    @staticmethod
    def forward(ctx, scores, v, gains):
        lse = scores.logsumexp(-1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        out = ((weights * gains).to(v.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype)
        ctx.save_for_backward((scores - lse[..., None]).exp(), v, out)
        ctx.gains = gains
        return out, lse

    @staticmethod
    def backward(ctx, out_grad, lse_grad):
        weights, v, out = ctx.saved_tensors
        delta = (out.float() * out_grad.float()).sum(-1) - lse_grad
        score_grads = weights * (out_grad.float() @ v.float().mT * ctx.gains - delta[..., None])
        return score_grads, ((weights * ctx.gains).to(v.dtype).float().mT @ out_grad.float()).to(v.dtype), None


def attention(q, k, v, mask, scale=None, bias=0, softcap=None, gains=1):
    """On [batch, heads, tokens, dim]. Returns the output and the lse. Below float64, it rounds as flash kernels do."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = _precise(q) @ _precise(k).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if q.itemsize == 2:
        scores = _Rounded.apply(scores, torch.float32, q.dtype)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = (scores + bias).masked_fill(~mask.to(q.device), -torch.inf)
    if q.itemsize <= 4:
        return _FlashRoundings.apply(scores, v, gains)
    return scores.softmax(-1) * gains @ v, scores.logsumexp(-1)


def fused_attention(q, k, v, mask, scale=None, bias=0):
    """The same output from PyTorch's fused kernels, which want equal head dims that divide by 8."""
    width = -(-max(q.shape[-1], v.shape[-1]) // 8) * 8
    padded = [torch.nn.functional.pad(t, (0, width - t.shape[-1])).contiguous() for t in (q, k, v)]
    padded = [t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in padded]
    additive = (
        (q.new_zeros(mask.shape) + bias)
        .to(q.dtype)
        .masked_fill(~mask.to(q.device), -torch.inf)
        .expand(*q.shape[:3], -1)
    )
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    out = torch.nn.functional.scaled_dot_product_attention(
        padded[0] * math.copysign(1, factor), *padded[1:], additive, scale=abs(factor)
    )
    return out[..., : v.shape[-1]], attention(q, k, v, mask, scale, bias)[1]


def neighborhood_attention(
    q,
    k,
    v,
    kernel_size,
    stride,
    dilation,
    is_causal,
    scale=None,
    bias=None,
    additional_keys=None,
    additional_values=None,
    attention=attention,
):
    lengths = q.shape[1:-2]
    mask = neighborhood_mask(lengths, kernel_size, stride, dilation, is_causal)
    bias = torch.zeros(mask.shape).to(q) if bias is None else dense_bias(bias, lengths, kernel_size, dilation)
    queries, keys, values = (t.flatten(1, -3) for t in (q, k, v))
    if additional_keys is not None:
        keys, values = torch.cat([keys, additional_keys], 1), torch.cat([values, additional_values], 1)
        more = (0, additional_keys.shape[1])
        mask, bias = torch.nn.functional.pad(mask, more, value=True), torch.nn.functional.pad(bias, more)
    out, lse = attention(*(t.transpose(1, 2) for t in (queries, keys, values)), mask, scale, bias)
    return out.transpose(1, 2).unflatten(1, lengths).contiguous(), lse.transpose(1, 2).unflatten(1, lengths)


def sliding_tile_attention(q, k, v, window, canvas, tile, text_length=0, scale=None, attention=attention):
    windows = [window] if isinstance(window[0], int) else window
    masks = [sliding_tile_mask(each, canvas, tile, text_length, q.shape[2]) for each in windows]
    return attention(q, k, v, torch.stack(masks), scale)[0]


def _window_keys(lengths, kernel_size, dilation, is_causal):
    """[queries, slots]: the key in each slot, or -1 if causality empties it."""
    per_axis = [
        [(window(query, length, kernel, 1, step, causal) + [-math.inf] * kernel)[:kernel] for query in range(length)]
        for length, kernel, step, causal in zip(lengths, kernel_size, dilation, is_causal, strict=True)
    ]
    pitches = [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    return torch.tensor(
        [
            [max(sum(map(operator.mul, key, pitches)), -1) for key in itertools.product(*windows)]
            for windows in itertools.product(*per_axis)
        ]
    )


def unfused_attention(q, k, v, kernel_size, dilation, is_causal, rpb=None):
    """Heads first. Returns the output and the scores."""
    lengths = q.shape[2:-1]
    keys = _window_keys(lengths, kernel_size, dilation, is_causal).to(q.device)
    dense = _precise(q).flatten(2, -2) @ _precise(k).flatten(2, -2).mT
    if rpb is not None:
        dense = dense + dense_bias(rpb, lengths, kernel_size, dilation)
    index = keys.clamp(min=0).expand(*q.shape[:2], -1, -1)
    scores = dense.gather(-1, index).to(q.dtype).masked_fill(keys < 0, -torch.inf)
    weights = torch.zeros_like(dense).scatter_add(-1, index, _precise((scores / 8).softmax(-1)))
    out = (weights @ _precise(v).flatten(2, -2)).to(v.dtype)
    return out.unflatten(2, lengths), scores.unflatten(2, lengths).nan_to_num(neginf=0)
