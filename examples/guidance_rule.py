"""A guidance rule of one's own, compared with CFG on the same noise and labels.

python examples/guidance_rule.py runs/demo
scoresteer evaluate runs/demo --method cfg --method examples/guidance_rule.py:FadingCFG
"""

import sys

from scoresteer import evaluate
from scoresteer.diffusion import Guided
from scoresteer.diffusion.conditions import per_sample, unguided


class FadingCFG(Guided):
    """CFG whose scale falls from `scale` on clean images to 1 on pure noise."""

    convention = "u + s (c - u), where s falls from the scale to 1 as the noise rises"
    needs_null = True

    def __init__(self, base, scale):
        super().__init__(base)
        self.scale = scale

    def forward(self, x, t, condition=None):
        conditional = self.base(x, t, condition)
        unconditional = self.base(x, t, unguided(condition) or None)
        scale = 1 + (self.scale - 1) * (1 - self.schedule.fraction(t))
        return unconditional + per_sample(scale, x) * (conditional - unconditional)


if __name__ == "__main__":
    run = sys.argv[1] if len(sys.argv) > 1 else "runs/demo"
    result = evaluate(run, methods=["cfg", FadingCFG], scales=[1.25, 1.5, 2, 3])
    [best] = result.comparisons
    low, high = best.ci95["distance"]
    print(f"At their best scales, FadingCFG - cfg lies between {low:.2f} and {high:.2f} (95%).")
    print(f"Report: {result.report}")
