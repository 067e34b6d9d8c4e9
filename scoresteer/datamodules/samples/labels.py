"""From labels as written (names or numbers) to class indices."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from scoresteer.diffusion.denoiser import distinct
from scoresteer.errors import UserError, suggest
from scoresteer.terminal import printable

CLASSES_FILE = "classes.txt"


def text_of(data: bytes, name: object) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from None


def label_of(value: object) -> str | None:
    """One spelling for each label: 3, "03" and 3.0 are "3". Nothing, "" and -1 are no label."""
    text = "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split())
    if number := re.fullmatch(r"(-?\d+)(\.0+)?", text):
        text = str(int(number[1]))
    return None if text in ("", "-1") else text


def parse_classes(data: bytes, name: object) -> list[str]:
    """Class names, one a line, in the order of their indices."""
    lines = unicodedata.normalize("NFC", text_of(data, name)).strip().splitlines()
    classes = [line.strip() for line in lines]
    if "" in classes:
        raise UserError(f"{name} has an empty line after class {classes.index('') - 1}. Remove or name it.")
    return distinct(classes)


def read_classes(classes: str | Path | Sequence[str]) -> list[str]:
    """Class names from a list, or from the file that lists them."""
    if not isinstance(classes, str | Path):
        return distinct(classes)
    if not Path(classes).is_file():
        raise UserError(f"The class list {classes} does not exist. Give a text file with one name a line.")
    return parse_classes(Path(classes).read_bytes(), classes)


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """The distinct labels, in numeric order if all are numbers, else in torchvision's (code point) order."""
    names = set(labels)
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def class_indices(labels: Iterable[str], classes: Sequence[str], where: object) -> dict[str, int]:
    """Each label's index in `classes`. The labels are all names, or else all numbers from 0."""
    labels = set(labels)
    names = {label_of(name) or name: index for index, name in enumerate(classes)}
    names |= {name: index for index, name in enumerate(classes)}
    # A manifest's names have their control characters spelt out, and a source's have not.
    spelt = {printable(name): index for name, index in names.items()}
    names |= {label: spelt[printable(label)] for label in labels - names.keys() if printable(label) in spelt}
    if labels <= names.keys():
        return names
    if all(label.isdecimal() and int(label) < len(classes) for label in labels):
        return {label: int(label) for label in labels}
    label = sorted_classes(labels - names.keys())[-1]
    raise UserError(
        f"{where} has the label {label!r}. Labels must all be among the {len(classes)} class names, or all "
        f"be indices from 0 to {len(classes) - 1}. {suggest(label, map(printable, classes))}"
    )
