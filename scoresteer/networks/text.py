"""A frozen Hugging Face text model, as a source of token embeddings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from scoresteer.errors import require
from scoresteer.networks.frozen import Frozen
from scoresteer.networks.hardware import encoder_autocast
from scoresteer.networks.hub import address
from scoresteer.settings.data import TEXT_LENGTH


def pad(text: Tensor, length: int) -> Tensor:
    """Return (B, L, D) embeddings, extended to `length` with rows of NaN."""
    return torch.nn.functional.pad(text, (0, 0, 0, length - text.shape[1]), value=torch.nan)


def _is_in_pipeline(name: str) -> bool:
    """Return whether the name is `PIPELINE/text_encoder`, for a pipeline's folder or hub id."""
    path = Path(name)
    if path.name != "text_encoder":
        return False
    if path.is_absolute():
        return (path.parent / "tokenizer").is_dir()
    return len(path.parts) == 3


@contextmanager
def _masks_unread() -> Iterator[None]:
    """Have transformers always apply the attention mask. To find it needless, it would wait for the GPU."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    def always(build: Callable[..., Tensor], **arguments: object) -> Tensor:
        return build(**arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    kinds = ("sdpa", "eager")
    for kind in kinds:
        builders[kind] = partial(always, builders[kind])  # an override, which `del` takes away
    try:
        yield
    finally:
        for kind in kinds:
            del builders[kind]


class TextEncoder(Frozen):
    """The last hidden states of a BERT-like model, of T5's encoder, or of CLIP's text tower.

    `PIPELINE/text_encoder` is read as Stable Diffusion reads it: padded to full length, with no mask. With
    `reduced`, a GPU computes in bfloat16.
    """

    def __init__(self, name: str, max_length: int = TEXT_LENGTH) -> None:
        super().__init__(name)
        transformers = require("transformers", "pretrained")
        self.unmasked = _is_in_pipeline(self.name)
        root = str(Path(self.name).parent) if self.unmasked else self.name
        model_folder = "text_encoder" if self.unmasked else ""
        tokenizer_folder = "tokenizer" if self.unmasked else ""
        source = {"revision": address(root).revision, "trust_remote_code": False}
        with self.loading("text encoder"):
            config = transformers.AutoConfig.from_pretrained(root, subfolder=model_folder, **source)
            has_text_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            loader = transformers.AutoModelForTextEncoding if has_text_class else transformers.AutoModel
            model = loader.from_pretrained(
                root, subfolder=model_folder, use_safetensors=True, dtype=torch.float32, **source
            )
            if model.config.is_encoder_decoder and not has_text_class:
                self.model = model.get_encoder()
            else:
                self.model = getattr(model, "text_model", model)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                root, subfolder=tokenizer_folder, padding_side="right", **source
            )
            if not self.tokenizer.pad_token:
                self.tokenizer.pad_token = self.tokenizer.eos_token
            self.dim: int = config.get_text_config().hidden_size
        most: int = self.tokenizer.model_max_length
        self.max_length = most if self.unmasked else min(max_length, most)

    @torch.no_grad()
    def states(self, captions: list[str], reduced: bool = True) -> Tensor:
        """Return float32 (B, L, D), with NaN at masked padding. An empty caption is encoded as any is."""
        device = next(self.parameters()).device
        padding = "max_length" if self.unmasked else "longest"
        tokens = self.tokenizer(
            captions, padding=padding, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        ids = tokens["input_ids"].to(device, non_blocking=True)
        mask = None if self.unmasked else tokens["attention_mask"].to(device, non_blocking=True)
        with torch.autocast("cpu", enabled=False), encoder_autocast(device, reduced), _masks_unread():
            states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return states if mask is None else states.masked_fill(mask[..., None] == 0, torch.nan)

    def forward(self, captions: list[str], reduced: bool = True) -> Tensor:
        """Return the `states`, but all NaN for an empty caption, the null one. Repeats are encoded once."""
        captions = [caption.strip() for caption in captions]
        if not any(captions):
            return next(self.parameters()).new_full((len(captions), 1, self.dim), torch.nan)
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(captions))}
        states = self.states(list(rows), reduced)
        if "" in rows:
            states[rows[""]].fill_(torch.nan)
        order = torch.tensor([rows[caption] for caption in captions])
        return states[order.to(states.device, non_blocking=True)]
