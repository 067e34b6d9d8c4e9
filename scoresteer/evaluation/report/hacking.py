"""The report's section on reward fine-tuning."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from scoresteer.evaluation.report.plots import Picture, new_plot, picture
from scoresteer.records.display.html import render
from scoresteer.records.display.plots import BLUE, embed, style
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run


def hacking_section(run: Run) -> Markup:
    """Return reward, KL, diversity and distance, with samples before and after. Empty in other runs."""
    checks = Check.all_in(run.path / FOLDER)
    if not checks:
        return Markup()
    base = checks[0]
    last = checks[-1]
    history = [row for row in run.history() if "train/reward" in row]
    reward = {check.step: check.reward for check in checks}
    kl = {check.step: check.kl for check in checks}
    diversity = {check.step: 100 * check.variety(base) for check in checks}
    distance = {check.step: check.distance for check in checks}
    plots = [
        _curve("Reward", "mean", reward, [(row["step"], row["train/reward"]) for row in history]),
        _curve("KL to the base", "nats per sample", kl, [(row["step"], row["train/kl"]) for row in history]),
        _curve("Diversity", "% of the base's", diversity),
        _curve(f"Distance from {last.against}", f"{last.features} features", distance),
    ]
    files = {"Before": base.file(run.path / FOLDER, "png")}
    if last.step:
        files[f"After {last.step:,} steps"] = last.file(run.path / FOLDER, "png")
    sheets = {title: embed(file.read_bytes(), "png") for title, file in files.items() if file.exists()}
    template = Path(__file__).with_name("hacking.html.jinja")
    return render(template, checks=checks, base=base, last=last, plots=plots, sheets=sheets)


def _curve(
    title: str, unit: str, by_step: Mapping[int, float], training: Sequence[tuple[float, float]] = ()
) -> Picture:
    plot = new_plot()
    style(plot, "step", unit)
    plot.plot(list(by_step), list(by_step.values()), "o-", color=BLUE, label="fixed seeds")
    if training:
        plot.plot(*zip(*training, strict=True), color="#9ca3af", label="training samples", zorder=1)
        plot.legend(frameon=False)
    else:
        plot.set_ylim(0, 1.1 * max(by_step.values()) or 1)
    return picture(plot, title)
