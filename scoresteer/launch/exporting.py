"""A model to give away: its averaged weights, what rebuilds it, and how it scored."""

from pathlib import Path
from typing import Any

import safetensors.torch

from scoresteer.errors import UserError
from scoresteer.evaluation.tables import caption, columns
from scoresteer.files import atomic, write_json, write_text
from scoresteer.launch.loading import EXPORT_INDEX, EXPORT_WEIGHTS, read_stored
from scoresteer.records.result import Result
from scoresteer.records.run import FORMAT_VERSION

PRIVATE = ("data", "slurm", "wandb", "nightly", "checkpoint", "trainer")  # they describe the owner's machines


def write_export(source: Path, step: int | None, out: Path) -> int:
    """Returns the step that was exported."""
    stored, run = read_stored(source, step)
    if stored is None:
        raise UserError(
            f"{source} is not a run. Give the --out folder of `train`, or one of its checkpoints."
        )
    config = {key: value for key, value in stored["config"].items() if key not in PRIVATE}
    config["evaluation"] = config["evaluation"] | {"weights": None}
    config["trainer"] = {"precision": stored["config"]["trainer"]["precision"]}
    results = [r for r in (run.results() if run else []) if r.step == stored["step"] and not r.missing]
    index = {"format_version": FORMAT_VERSION, "step": stored["step"], "signature": stored["signature"]}
    index |= {"config": config, "results": [result.model_dump() for result in results]}
    with atomic(out / EXPORT_WEIGHTS) as file:
        file.write(
            safetensors.torch.save({name: value.contiguous() for name, value in stored["ema"].items()})
        )
    write_text(
        out / "README.md", _card(index, sum(value.numel() for value in stored["ema"].values()), results)
    )
    write_json(out / EXPORT_INDEX, index)  # last: it is what makes the folder an export
    return stored["step"]


def _card(index: dict[str, Any], size: int, results: list[Result]) -> str:
    signature = index["signature"]
    lines = [
        "---\nlibrary_name: scoresteer\ntags: [diffusion]\n---\n",
        f"# A scoresteer `{index['config']['task']}` model\n",
        f"{size:,} averaged weights after {index['step']:,} steps, for samples of shape "
        f"{'x'.join(map(str, signature['shape']))}, "
        f"conditioned on {' and '.join(signature['conditions']) or 'nothing'}. "
        f"`{EXPORT_INDEX}` has the settings and class names.\n",
        "```\nscoresteer sample THIS_FOLDER --out samples --n 64\n```\n",
    ]
    for result in results:
        table = columns(result)
        rows = [list(table), ["---"] * len(table), *zip(*table.values(), strict=True)]
        lines += [
            *(f"| {' | '.join(row)} |" for row in rows),
            f"\n{caption(result)} Scale: {result.convention}.\n",
        ]
    return "\n".join(lines)
