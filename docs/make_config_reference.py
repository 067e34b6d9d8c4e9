"""Writes config.md from the settings' types: python docs/make_config_reference.py"""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from scoresteer.launch.config import Config
from scoresteer.settings.section import Section

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config reference

Set a key in a YAML file, or as `section.key=value` after the config's name. Write a list as `[a, b]` and
no value as `null`. Relative paths start from the folder in which you run the command. This page is generated
by `python docs/make_config_reference.py`.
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


def page():
    sections = {}
    for heading, row in rows(Config):
        sections.setdefault(
            heading, [f"\n## {heading}\n", "| key | default | meaning |", "|---|---|---|"]
        ).append(row)
    return INTRODUCTION + "\n".join(line for lines in sections.values() for line in lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
