"""Writes config.md from the settings' types: python docs/make_config_reference.py"""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from scoresteer.models.tasks import TASKS
from scoresteer.settings.config import Config
from scoresteer.settings.section import Section

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config reference

Set a key in a YAML file, or as `section.key=value` after the config's name. Write a list as `[a, b]` and
no value as `null`. Relative paths start from the folder in which you run the command. This page is generated
by `python docs/make_config_reference.py`.

A key that would have no effect is refused with the reason, and so is a value past its limit. Each task reads
the sections in its row, and those that no row names. A run's `config.yaml` lists every key, with the defaults
in those that its task and network do not read.

| task | needs | reads |
|---|---|---|
"""


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        options = (field.annotation, *get_args(field.annotation))
        if nested := [option for option in options if type(option) is type(Section)]:
            yield from rows(nested[0], f"{prefix}{name}.")
            continue
        default = (
            "required"
            if field.is_required()
            else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
        )
        meaning = " ".join((field.description or "").split()).replace("|", r"\|")
        if get_origin(field.annotation) is Literal:
            meaning += (
                f" One of {', '.join(f'`{choice}`' for choice in dict.fromkeys(map(str, options[1:])))}."
            )
        yield prefix.partition(".")[0] or "General", f"| `{prefix}{name}` | {default} | {meaning} |"


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def page():
    sections = {}
    for heading, row in rows(Config):
        sections.setdefault(
            heading, [f"\n## {heading}\n", "| key | default | meaning |", "|---|---|---|"]
        ).append(row)
    tasks = "".join(
        f"| `{task}` | {listed(keys.needs)} | {listed(keys.reads)} |\n" for task, keys in TASKS.items()
    )
    return INTRODUCTION + tasks + "\n".join(line for lines in sections.values() for line in lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
