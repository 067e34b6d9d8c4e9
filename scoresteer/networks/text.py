"""A frozen Hugging Face text model, as a source of token embeddings."""

import torch
from torch import Tensor

from scoresteer.errors import require
from scoresteer.networks.frozen import Frozen
from scoresteer.settings.data import TEXT_LENGTH


def pad(text: Tensor, length: int) -> Tensor:
    """(B, L, D) embeddings, extended to `length` with rows of NaN."""
    return torch.nn.functional.pad(text, (0, 0, 0, length - text.shape[1]), value=torch.nan)


class TextEncoder(Frozen):
    """The last hidden states of a BERT-like model, of T5's encoder, or of CLIP's text tower."""

    def __init__(self, name: str, max_length: int = TEXT_LENGTH) -> None:
        super().__init__(name)
        transformers = require("transformers", "pretrained")
        with self.loading("text encoder"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            kind = transformers.AutoModelForTextEncoding if known else transformers.AutoModel
            model = kind.from_pretrained(
                self.name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
            self.model = (
                model.get_encoder()
                if model.config.is_encoder_decoder and not known
                else getattr(model, "text_model", model)
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
            self.tokenizer.padding_side = "right"
            self.dim: int = config.get_text_config().hidden_size
        self.max_length = min(max_length, self.tokenizer.model_max_length)

    @torch.no_grad()
    def forward(self, captions: list[str]) -> Tensor:
        """float32 (B, longest, D), with NaN as padding. An empty caption is all NaN: the null condition."""
        device = next(self.parameters()).device
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(c.strip() for c in captions))}
        if not any(rows):
            return torch.full((len(captions), 1, self.dim), torch.nan, device=device)
        tokens = self.tokenizer(
            list(rows), padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        mask = tokens["attention_mask"].to(device)
        with torch.autocast(device.type, enabled=False):
            states = self.model(
                input_ids=tokens["input_ids"].to(device), attention_mask=mask
            ).last_hidden_state
        states = states.masked_fill(mask[..., None] == 0, torch.nan)
        if "" in rows:
            states[rows[""]] = torch.nan
        return states[[rows[caption.strip()] for caption in captions]]
