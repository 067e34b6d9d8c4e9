"""Reward fine-tuning: error against a closed form, the presets, and reward against KL."""
