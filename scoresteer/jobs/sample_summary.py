"""What `sample` returns, and keeps in samples.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from scoresteer.jobs.sample_files import BATCH, SHEET


@dataclass(frozen=True, kw_only=True)
class Samples:
    """A folder of samples, with the settings that made them. A notebook shows its sheet."""

    folder: Path
    model: str
    step: int
    scale: float
    convention: str
    """What the scale means."""
    n: int
    steps: int
    sampler: str
    interval: tuple[float, float] | None
    seed: int
    method: Mapping[str, object]
    """The guidance method's name and options."""
    ema: float | None
    cell: str
    """The scale in words, with any other axis of the grid that was chosen."""
    labels: list[str] = field(repr=False)
    """Sample i has the class `labels[i % len(labels)]`."""
    conditions: dict[str, list[str]] = field(repr=False)
    """The values that each condition was given."""
    adapters: list[tuple[str, float]] | None = None
    """The name and strength of each adapter that was stacked on. None for a model without any."""
    strength: float | None = None
    internal_scale: float | None = None
    """None for a model without a weak head."""
    figures: dict[str, float] | None = None
    """What a method that estimates Z learned, such as `log_z`. Only rank 0 has them."""

    @property
    def sheet(self) -> Path | None:
        """A PNG of the first samples, or None if they are not images."""
        path = self.folder / SHEET
        return path if path.exists() else None

    @property
    def images(self) -> list[Path]:
        """The PNG of each sample, in order. There are none if the samples are in samples.npz."""
        return sorted(self.folder.glob("images/*.png"))

    def summary(self) -> dict[str, object]:
        """Return the contents of samples.json."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "folder"}
        for key in ("adapters", "strength", "internal_scale", "figures"):
            if values[key] is None:
                del values[key]
        return values

    def __str__(self) -> str:
        what = "images" if self.sheet else "samples"
        lines = [f"Wrote {self.n:,} {what} at scale {self.cell}; see {self.sheet or self.folder / BATCH}."]
        lines += [f"{name}: {value:.4g}" for name, value in (self.figures or {}).items()]
        return "\n".join(lines)

    def _repr_png_(self) -> bytes | None:
        return self.sheet.read_bytes() if self.sheet else None
