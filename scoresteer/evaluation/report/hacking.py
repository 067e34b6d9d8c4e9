"""The report's section on reward fine-tuning."""

from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from scoresteer.evaluation.report.plots import BLUE, Picture, axes, embed, picture
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run


def hacking_section(run: Run) -> Markup:
    """Reward, KL, diversity and distance side by side, with samples before and after. Empty in other runs."""
    if not (checks := Check.all_in(run.path / FOLDER)):
        return Markup()
    base, last, history = checks[0], checks[-1], [row for row in run.history() if "train/reward" in row]
    steps = [check.step for check in checks]
    curves = {
        "Reward": ("mean", [check.reward for check in checks], "train/reward"),
        "KL to the base": ("nats per sample", [check.kl for check in checks], "train/kl"),
        "Diversity": ("% of the base's", [100 * check.variety(base) for check in checks], None),
        f"Distance from {last.against}": (f"{last.features} features", [c.distance for c in checks], None),
    }
    plots = [
        _curve(title, unit, steps, values, [(row["step"], row[key]) for row in history] if key else [])
        for title, (unit, values, key) in curves.items()
    ]
    shown = {"Before": base} | ({f"After {last.step:,} steps": last} if last.step else {})
    files = {title: check.file(run.path / FOLDER, "png") for title, check in shown.items()}
    sheets = {title: embed(file.read_bytes(), "png") for title, file in files.items() if file.exists()}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("scoresteer.evaluation.report", "."), autoescape=True
    )
    page = pages.get_template("hacking.html.jinja")
    return Markup(page.render(checks=checks, base=base, last=last, plots=plots, sheets=sheets))


def _curve(
    title: str, unit: str, steps: list[int], values: list[float], training: Sequence[tuple[float, float]]
) -> Picture:
    plot = axes("step", unit)
    plot.plot(steps, values, "o-", color=BLUE, label="fixed seeds")
    if training:
        plot.plot(*zip(*training, strict=True), color="#9ca3af", label="training samples", zorder=1)
        plot.legend(frameon=False)
    else:
        plot.set_ylim(0, 1.1 * max(values) or 1)
    return picture(plot, title)
