"""Adapters: LoRA's speed beside peft, and how well trained adapters follow their conditions."""
