"""IP-Adapter (Ye et al., 2023)."""

import copy
import hashlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.adapters.adapter import Call, Gain, ImageAdapter, add_to_tokens, scaled
from scoresteer.adapters.anatomy import blocks, pixel_shape
from scoresteer.errors import UserError
from scoresteer.networks.layers import CrossAttention, zeroed
from scoresteer.networks.pretrained.latent import StableDiffusion
from scoresteer.networks.vision import Vision
from scoresteer.settings import adaptation

TOKENS = 4  # diffusers assumes this many
CONTEXT = 128  # their width, for a backbone with no cross-attention of its own
REMEMBERED = 100_000  # embeddings


class Encoder:
    """Pixels -> (B, D) embeddings. It is no module, so that it is neither saved, sharded nor copied."""

    def __init__(self, name: str, size: int | None, image_side: int) -> None:
        self.vision, self.known = Vision(name), dict[bytes, Tensor]()
        config = self.vision.model.config
        if size is None and config.model_type.startswith("dinov2"):  # it was trained on small crops too
            size = min(self.vision.side, -(-3 * image_side // config.patch_size) * config.patch_size)
        self.vision.side = size or self.vision.side
        try:
            self.width = self(torch.zeros(1, 3, 1, 1)).shape[1]
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"{name} cannot take images of ip_adapter.size={size}. Leave that key out."
            ) from error

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        if not pixels.is_cpu:
            return self.vision.to(pixels.device)(pixels).float()
        # On a CPU the encoder can cost more than the training step. Images go through it singly and in
        # float32, so that an embedding does not depend on what was remembered, and a resumed run is exact.
        with torch.autocast("cpu", enabled=False):
            return torch.cat([self._remembered(image) for image in pixels.float().contiguous().split(1)])

    def _remembered(self, image: Tensor) -> Tensor:
        key = hashlib.sha256(image.numpy().data).digest()
        embedding = self.known[key] if key in self.known else self.vision.cpu()(image).clone()
        if len(self.known) < REMEMBERED:
            self.known[key] = embedding
        return embedding

    def __deepcopy__(self, memo: dict[int, Any]) -> "Encoder":
        return self


class Decoupled(nn.Module):
    """Keys and values for the image, beside those that a diffusers attention layer has for text."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.to_k_ip, self.heads = copy.deepcopy(attention.to_k).requires_grad_(True), attention.heads
        self.to_v_ip = zeroed(copy.deepcopy(self.to_k_ip))

    def forward(self, query: Tensor, context: tuple[Tensor, None]) -> Tensor:
        parts = query, self.to_k_ip(context[0]), self.to_v_ip(context[0])
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class IPAdapter(ImageAdapter):
    """Attention(Q, K, V) + Attention(Q, K', V'), with K' and V' made from a frozen encoder's embedding.

    Stable Diffusion lends the queries of its text attention. Other backbones get a whole new cross-attention
    after each block. The condition `prompt_image` is pixels in [-1, 1] or, faster, what `convert` makes of
    them; null is the zero embedding. `settings` are the keys of the config's `ip_adapter` section.
    """

    def __init__(self, base: Any, **settings: Any) -> None:
        given = adaptation.IPAdapter(**settings)
        super().__init__(base, given)
        self.conditions, network = ("prompt_image",), base.network
        self.picture_shape = pixel_shape(base)
        self.encoder = Encoder(given.encoder, given.size, max(self.picture_shape[1:]))
        self.decoupled = isinstance(base, StableDiffusion)
        layers: dict[str, nn.Module]
        if self.decoupled:
            context = network.config.cross_attention_dim
            layers = {name: Decoupled(m) for name, m in network.named_modules() if name.endswith(".attn2")}
        else:
            context, widths = CONTEXT, blocks(network)
            layers = {n: CrossAttention(w, context, 1 if w % 32 else w // 32) for n, w in widths.items()}
        self.sites, self.layers = list(layers), nn.ModuleList(layers.values())
        self.proj, self.norm = nn.Linear(self.encoder.width, TOKENS * context), nn.LayerNorm(context)

    def attach(self, network: nn.Module) -> None:
        for k, site in enumerate(map(network.get_submodule, self.sites)):
            if self.decoupled:
                site.get_submodule("to_q").register_forward_hook(self._keep_query)
                site.get_submodule("to_out.0").register_forward_pre_hook(partial(self._beside, k))
            else:
                site.register_forward_hook(partial(self._after, k))

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        prompt = given.get("prompt_image", u.new_zeros(len(u), self.encoder.width))
        if prompt.ndim == 4:
            prompt = self.encoder(prompt.nan_to_num()) * ~prompt[:, :1, 0, 0].isnan()
        tokens = self.norm(self.proj(prompt.nan_to_num()).unflatten(1, (TOKENS, -1)))
        return Call(context=(tokens, None), gain=gain)

    def _attend(self, k: int, tokens: Tensor) -> Tensor:
        return scaled(self.layers[k](tokens, self.call["context"]), self.call["gain"])

    def _keep_query(self, module: nn.Module, args: tuple, query: Tensor) -> None:
        if self.call:
            self.call["query"] = query

    def _beside(self, k: int, module: nn.Module, args: tuple) -> Tensor | None:
        return args[0] + self._attend(k, self.call.pop("query")) if self.call else None

    def _after(self, k: int, module: nn.Module, args: tuple, h: Tensor) -> Tensor | None:
        return add_to_tokens(h, partial(self._attend, k)) if self.call else None

    def check(self, given: dict[str, Tensor]) -> None:
        prompt, width = given.get("prompt_image"), self.encoder.width
        if prompt is not None and prompt.ndim != 4 and prompt.shape[1:] != (width,):
            raise UserError(
                f"A prompt image is (B, C, H, W) pixels, or (B, {width}); got {tuple(prompt.shape)}."
            )

    def derive(self, pixels: Tensor, draw: Tensor | None = None) -> Tensor:
        return self.convert(pixels)

    def convert(self, pixels: Tensor) -> Tensor:
        return self.encoder(pixels)

    def adherence(self, samples: Tensor, condition: Tensor, real: Tensor) -> dict[str, Tensor]:
        """The cosine between the sample's embedding and the prompt's."""
        return {"prompt similarity": F.cosine_similarity(self.encoder(samples), condition)}
