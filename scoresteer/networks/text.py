"""A frozen Hugging Face text model, as a source of token embeddings."""

from pathlib import Path

import torch
from torch import Tensor

from scoresteer.errors import require
from scoresteer.networks.frozen import Frozen
from scoresteer.networks.hub import address
from scoresteer.settings.data import TEXT_LENGTH


def pad(text: Tensor, length: int) -> Tensor:
    """(B, L, D) embeddings, extended to `length` with rows of NaN."""
    return torch.nn.functional.pad(text, (0, 0, 0, length - text.shape[1]), value=torch.nan)


class TextEncoder(Frozen):
    """The last hidden states of a BERT-like model, of T5's encoder, or of CLIP's text tower.

    `PIPELINE/text_encoder` is read as Stable Diffusion reads it: padded to full length, with no mask.
    """

    def __init__(self, name: str, max_length: int = TEXT_LENGTH) -> None:
        super().__init__(name)
        transformers = require("transformers", "pretrained")
        path = Path(self.name)
        beside = (path.parent / "tokenizer").is_dir() if path.is_absolute() else len(path.parts) == 3
        self.unmasked = beside and path.name == "text_encoder"
        root, folder, words = (
            (str(path.parent), path.name, "tokenizer") if self.unmasked else (self.name, "", "")
        )
        source = {"revision": address(root).revision, "trust_remote_code": False}
        with self.loading("text encoder"):
            config = transformers.AutoConfig.from_pretrained(root, subfolder=folder, **source)
            known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            kind = transformers.AutoModelForTextEncoding if known else transformers.AutoModel
            model = kind.from_pretrained(
                root, subfolder=folder, use_safetensors=True, dtype=torch.float32, **source
            )
            both = model.config.is_encoder_decoder and not known
            self.model = model.get_encoder() if both else getattr(model, "text_model", model)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                root, subfolder=words, padding_side="right", **source
            )
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
            self.dim: int = config.get_text_config().hidden_size
        most: int = self.tokenizer.model_max_length
        self.max_length = most if self.unmasked else min(max_length, most)

    @torch.no_grad()
    def states(self, captions: list[str]) -> Tensor:
        """float32 (B, L, D), with NaN at masked padding. An empty caption is encoded like any other."""
        device = next(self.parameters()).device
        padding = "max_length" if self.unmasked else "longest"
        tokens = self.tokenizer(
            captions, padding=padding, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        mask = None if self.unmasked else tokens["attention_mask"].to(device)
        with torch.autocast(device.type, enabled=False):
            states = self.model(
                input_ids=tokens["input_ids"].to(device), attention_mask=mask
            ).last_hidden_state
        return states if mask is None else states.masked_fill(mask[..., None] == 0, torch.nan)

    def forward(self, captions: list[str]) -> Tensor:
        """The states, with an empty caption all NaN: the null condition. Repeats are encoded once."""
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(c.strip() for c in captions))}
        if not any(rows):
            return next(self.parameters()).new_full((len(captions), 1, self.dim), torch.nan)
        states = self.states(list(rows))
        if "" in rows:
            states[rows[""]] = torch.nan
        return states[[rows[caption.strip()] for caption in captions]]
