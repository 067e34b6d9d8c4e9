"""Options and output that commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import rich
import typer

from scoresteer.errors import UserError
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Judging, Sampling
from scoresteer.settings.section import Section
from scoresteer.settings.steering import METHODS


def option(section: type[Section], key: str) -> object:
    """Return an option that stands for a setting, and shares its help."""
    return typer.Option(help=section.model_fields[key].description, show_default=False)


ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a preset.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as optimizer.lr=1e-4.")
]
RunOut = Annotated[Path, typer.Option(help="The run's folder.")]
Runs = Annotated[list[Path], typer.Argument(help="Runs, or the folder of a sweep.")]
ModelName = Annotated[
    str, typer.Argument(help="A run, a checkpoint, an export, a diffusers folder or hub id.")
]
Step = Annotated[int | None, typer.Option(help="The run's checkpoint to use; by default its newest.")]
Devices = Annotated[
    str, typer.Option(help="Ranks to start. `auto` is one per GPU, or those of srun or torchrun.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Steps = Annotated[int | None, option(Sampling, "steps")]
Sampler = Annotated[str | None, option(Sampling, "sampler")]
Interval = Annotated[str | None, option(Sampling, "interval")]
Seed = Annotated[int | None, option(Sampling, "seed")]
BatchSize = Annotated[int | None, option(Sampling, "batch_size")]
Ema = Annotated[float | None, typer.Option(help="The length of the EMA to use.")]
Features = Annotated[str | None, option(Judging, "features")]
Weights = Annotated[str | None, option(Judging, "weights")]
ReferenceSize = Annotated[int | None, option(Judging, "reference_size")]
METHOD_HELP = (
    f"Steer by one of: {', '.join(METHODS)}; or by your own file.py:Class. The scale is its strength."
)
Method = Annotated[str | None, typer.Option(help=METHOD_HELP)]
Reward = Annotated[
    str | None,
    typer.Option(
        help="file.py:function, a predictor's run, jpeg, classifier:MODEL, similarity:IMAGE or "
        "inpaint:IMAGE,MASK."
    ),
]
Guide = Annotated[
    str | None,
    typer.Option(
        help="The run, checkpoint or export of a classifier, a predictor, a learned h, or a weaker model."
    ),
]
MethodOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="An option of the method, such as particles=32.")
]
Adapters = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:STRENGTH]", help="An adapter to stack on: ours, or a diffusers or peft LoRA."
    ),
]


def pairs(words: list[str] | None, flag: str, form: str) -> dict[str, str]:
    """Return the value of each KEY=VALUE by its key. A mistake names the `flag` and the `form` to write."""
    values = {}
    for word in words or ():
        key, equals, value = word.partition("=")
        if not equals:
            raise UserError(f"{flag} {word}: write {form}.")
        values[key] = value
    return values


def method_options(words: list[str] | None) -> dict[str, str]:
    return pairs(words, "--option", "KEY=VALUE, such as particles=32")


def given(section: type[Section], arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return the arguments other than None, once the section has accepted them."""
    values = {key: value for key, value in arguments.items() if value is not None}
    section(**values)
    return values


def show_result(result: Result | None, report: Path | None, as_json: bool) -> None:
    from scoresteer.evaluation.report.tables import terminal_table

    if as_json:
        print(result.model_dump_json(indent=2) if result else "null")
        return
    if result:
        rich.print(terminal_table(result))
    if report:
        print(f"Report: {report}")
