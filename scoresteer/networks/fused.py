"""diffusers' U-Net blocks with frozen weights, in float32 on a CPU. Anywhere else they are the stock ones.

A residual block works on a few images at a time, which stay in the cache, and saves half as much for the
backward pass. No weight or name changes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import UpBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scoresteer.networks.winograd import DOUBLED, Convolution, WinogradConv2d, chunk, rows, suits

LAYOUT = torch.channels_last
MOST_TOKENS = 256  # up to here, attention weights are smaller to keep than costly to compute again


def _hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def _untouched(*layers: nn.Module | None) -> bool:
    """Whether the layers may be passed over: they are frozen, and nothing wraps or hooks them."""
    return all(
        type(layer) in (WinogradConv2d, nn.Conv2d, nn.GroupNorm)
        and not _hooked(layer)
        and not any(p.requires_grad for p in layer.parameters())
        for layer in filter(None, layers)
    )


def _activate(norm: nn.GroupNorm, x: Tensor, moments: list[Tensor]) -> Tensor:
    """silu(norm(x)). Each group's mean and reciprocal deviation, as (2, B, groups), join the `moments`."""
    sizes = len(x), x.shape[1], x.shape[2:].numel(), norm.num_groups
    normed, *found = torch.native_group_norm(x, norm.weight, norm.bias, *sizes, norm.eps)
    moments.append(torch.stack(found))
    return F.silu(normed, inplace=True)


def _pull_back(norm: nn.GroupNorm, x: Tensor, moments: Tensor, gradient: Tensor) -> Tensor:
    """The gradient at x from that at silu(norm(x)), which it overwrites. x may be the first groups alone."""
    width, group = x.shape[1], norm.num_channels // norm.num_groups
    moments, weight = moments[..., : width // group].contiguous(), norm.weight[:width]
    mean, scale = moments.repeat_interleave(group, 2)
    shift = norm.bias[:width] - mean * (scale := scale * weight)
    normed = torch.addcmul(shift[..., None, None], x, scale[..., None, None], out=torch.empty_like(x))
    torch.ops.aten.silu_backward(gradient, normed, grad_input=gradient)
    sizes, wanted = (len(x), width, x.shape[2:].numel(), width // group), (True, False, False)
    return torch.ops.aten.native_group_norm_backward(gradient, x, *moments, weight, *sizes, wanted)[0]


class _Block(torch.autograd.Function):
    """shortcut(x) + conv2(silu(norm2(h))), for h = conv1(silu(norm1(x))) + shift. It saves only x and h.

    Only the first `live` channels of x get a gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, block: Any, live: int) -> Tensor:
        shortcut, bias, group = block.conv_shortcut, block.conv2.bias, x.shape[1] // block.norm1.num_groups
        if shortcut is not None and shortcut.bias is not None:
            bias = bias + shortcut.bias
        first, second = Convolution(block.conv1.weight), Convolution(block.conv2.weight)
        output, hidden = x.new_empty(len(x), *x.shape[2:], len(bias)).movedim(3, 1), []
        ctx.before, ctx.after = [], []
        for part, offset, out in zip(*(v.split(chunk(x)) for v in (x, shift, output)), strict=True):
            h = first(_activate(block.norm1, part, ctx.before)).add_(offset[..., None, None])
            torch.add(second(_activate(block.norm2, h, ctx.after)), bias[:, None, None], out=out)
            if shortcut is None:
                out.add_(part)
            else:
                rows(out).addmm_(rows(part), shortcut.weight.flatten(1).T)
            hidden += [h] * any(ctx.needs_input_grad)
        ctx.block, ctx.live = block, live + -live % group
        ctx.save_for_backward(x, *hidden)
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        block, live, (x, *hidden), shifts = ctx.block, ctx.live, ctx.saved_tensors, []
        first, second = Convolution(block.conv1.weight[:, :live], True), Convolution(block.conv2.weight, True)
        result, shortcut = torch.empty_like(x), block.conv_shortcut
        result[:, live:] = 0
        chunks = (v.split(chunk(x)) for v in (x[:, :live], gradient, result[:, :live]))
        for h, before, after, part, outer, out in zip(hidden, ctx.before, ctx.after, *chunks, strict=True):
            outer = outer.contiguous(memory_format=LAYOUT)
            inner = _pull_back(block.norm2, h, after, second(outer))
            shifts.append(inner.sum((2, 3)))
            if not ctx.needs_input_grad[0]:
                continue
            inner = _pull_back(block.norm1, part.contiguous(memory_format=LAYOUT), before, first(inner))
            if shortcut is None:
                torch.add(inner, outer[:, :live], out=out)
            else:
                rows(inner).addmm_(rows(outer), shortcut.weight.flatten(1)[:, :live])
                out.copy_(inner)
        return result if ctx.needs_input_grad[0] else None, torch.cat(shifts), None, None


class FusedResnetBlock2D(ResnetBlock2D):
    """Its time projection alone may be adapted."""

    def forward(self, x: Tensor, temb: Tensor, *args: Any, live: int = 0, **kwargs: Any) -> Tensor:
        layers = self.norm1, self.conv1, self.norm2, self.conv2, self.conv_shortcut
        if self.training or not (suits(x) and _untouched(*layers)):
            return super().forward(x, temb, *args, **kwargs)
        shift = (self.time_emb_proj(F.silu(temb)) + self.conv1.bias).expand(len(x), -1)
        return _Block.apply(x.contiguous(memory_format=LAYOUT), shift, self, live or x.shape[1])


class FusedUpBlock2D(UpBlock2D):
    """The last level of the way up. Skips from a level where nothing trains need no gradient."""

    def forward(
        self, hidden_states: Tensor, res_hidden_states_tuple: Any, temb: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        h, skips = hidden_states, res_hidden_states_tuple  # some U-Nets pass them by name
        if not suits(h) or any(block._forward_pre_hooks for block in self.resnets):  # a ControlNet's
            return super().forward(h, skips, temb, *args, **kwargs)
        for block, skip in zip(self.resnets, reversed(skips), strict=True):
            h = block(torch.cat([h, skip], 1), temb, live=0 if skip.requires_grad else h.shape[1])
        return h


class FusedUpsample2D(Upsample2D):
    def forward(self, x: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if output_size is None and suits(x) and _untouched(self.conv):
            return self.conv.by(DOUBLED, x)
        return super().forward(x, output_size, *args, **kwargs)


class FusedAttention(Attention):
    """One head over a small map. softmax(X Q^T K X^T) X (O V)^T takes two projections in place of four.

    A LoRA layer is added to its weight first. Its `gains` give each update's strength, for each sample.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layers, count = (self.to_q, self.to_k, self.to_v, self.to_out[0]), x.shape[2:].numel()
        linear = all((type(m) is nn.Linear or hasattr(m, "gains")) and not _hooked(m) for m in layers)
        frozen = not (self.training or self.to_k.bias.requires_grad)  # softmax cancels that bias
        if not (linear and frozen and suits(x) and count <= MOST_TOKENS):
            return super().forward(x, *args, **kwargs)
        gains = {name: gain() for m in layers for name, gain in getattr(m, "gains", {}).items()}
        columns = [torch.as_tensor(gain, dtype=x.dtype).expand(len(x)) for gain in (1, *gains.values())]
        distinct, kinds = torch.stack(columns, 1).unique(dim=0, return_inverse=True)
        if len(distinct) * x.shape[1] >= len(x) * count:  # multiplying the weights would cost more
            return super().forward(x, *args, **kwargs)
        q, k, v, o = (_weights(m, dict(zip(gains, distinct.T[1:], strict=True))) for m in layers)
        tokens, k = self.group_norm(x).flatten(2).mT, self.scale * k
        queries = _project(tokens, k.mT @ q, self.to_q.bias @ k, kinds)
        mixed = (queries @ tokens.mT).softmax(2) @ tokens
        return x + _project(mixed, o @ v, o @ self.to_v.bias + self.to_out[0].bias, kinds).mT.view_as(x)


def _project(tokens: Tensor, matrices: Tensor, biases: Tensor, kinds: Tensor) -> Tensor:
    """Each sample's tokens (B, N, C) under the affine map of its kind."""
    if len(matrices) == 1:
        return F.linear(tokens, matrices[0], biases[0])
    # Unlike indexing, index_select has a backward pass that repeats exactly.
    matrices, biases = (v.index_select(0, kinds) for v in (matrices, biases.expand(len(matrices), -1)))
    return torch.baddbmm(biases[:, None], tokens, matrices.mT)


def _weights(layer: Any, gains: dict[str, Tensor]) -> Tensor:
    """W + gain (alpha / rank) B A as (n, outputs, inputs), for gains (n,). With no LoRA, n is 1."""
    weight = layer.weight[None]
    for name in getattr(layer, "gains", ()):
        gain = layer.scaling[name] * gains[name][:, None, None]
        weight = weight + (gain * layer.lora_B[name].weight) @ layer.lora_A[name].weight
    return weight


def _faster(block: Any) -> type | None:
    """The class that stands in for the block's, if the block has the usual options."""
    if type(block) is ResnetBlock2D:
        usual = block.time_embedding_norm == "default" and block.output_scale_factor == 1
        usual &= type(block.nonlinearity) is nn.SiLU and block.time_emb_proj is not None
        usual &= not (block.up or block.down or block.skip_time_act)
        usual &= type(block.conv1) is type(block.conv2) is WinogradConv2d
        return FusedResnetBlock2D if usual else None
    if type(block) is UpBlock2D and block.upsamplers is None:
        return FusedUpBlock2D if all(type(part) is FusedResnetBlock2D for part in block.resnets) else None
    if type(block) is Upsample2D and block.interpolate and block.norm is None:
        return FusedUpsample2D if type(getattr(block, "conv", None)) is WinogradConv2d else None
    if type(block) is Attention and block.group_norm is not None and block.residual_connection:
        usual = (block.heads, block.rescale_output_factor, block.use_bias) == (1, 1, True)
        return FusedAttention if usual else None
    return None


def fuse(network: nn.Module) -> nn.Module:
    """Give the blocks of an accelerated network their faster forms, the innermost first."""
    for block in reversed(list(network.modules())):
        block.__class__ = _faster(block) or type(block)
    return network
