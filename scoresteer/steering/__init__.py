"""Ways to steer a denoiser, one file each."""

from scoresteer.steering.cfg import CFG

__all__ = ["CFG"]
