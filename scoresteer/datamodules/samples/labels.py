"""From labels as written (names or numbers) to class indices."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from scoresteer.diffusion.denoiser import distinct
from scoresteer.errors import UserError, suggest
from scoresteer.terminal import printable

CLASSES_FILE = "classes.txt"
log = logging.getLogger(__name__)


def text_of(data: bytes, name: str | Path) -> str:
    """Return the text of the UTF-8 file called `name`."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from None


def label_of(value: object) -> str | None:
    """Return a label in its one spelling: 3, "03" and 3.0 are "3". None, "" and -1 are no label."""
    if value is None:
        return None
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    number = re.fullmatch(r"(-?\d+)(\.0+)?", text)
    if number:
        text = str(int(number[1]))
    return None if text in ("", "-1") else text


def parse_classes(data: bytes, name: str | Path) -> list[str]:
    """Return the class names of a file that has one a line, in the order of their indices."""
    lines = unicodedata.normalize("NFC", text_of(data, name)).strip().splitlines()
    classes = [line.strip() for line in lines]
    if not classes:
        raise UserError(f"{name} is empty. Write one class name a line, or remove the file.")
    if "" in classes:
        raise UserError(f"{name} has an empty line after class {classes.index('') - 1}. Remove or name it.")
    return distinct(classes)


def read_classes(classes: str | Path | Sequence[str]) -> list[str]:
    """Return the class names of a list, or of the file that lists them."""
    if not isinstance(classes, str | Path):
        return distinct(classes)
    if not Path(classes).is_file():
        raise UserError(f"The class list {classes} does not exist. Give a text file with one name a line.")
    return parse_classes(Path(classes).read_bytes(), classes)


def classes_beside(path: Path) -> list[str] | None:
    """Return the names in the `classes.txt` beside a file, or None if there is none."""
    listed = path.with_name(CLASSES_FILE)
    return read_classes(listed) if listed.is_file() else None


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels, in numeric order if all are numbers, else in torchvision's order."""
    names = set(labels)
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def warn_of_lookalikes(classes: Sequence[str], where: str | Path) -> None:
    """Warn of the first two classes that may be one, typed in two ways. "A" and "a" can really differ."""
    seen: dict[str, str] = {}
    for name in classes:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        if folded in seen:
            log.warning(
                "%s has both %r and %r as classes. If they are one, spell it one way.",
                where,
                seen[folded],
                name,
            )
            return
        seen[folded] = name


def class_indices(labels: Iterable[str], classes: Sequence[str], where: str | Path) -> dict[str, int]:
    """Return each label's index in `classes`. The labels are all names, or else all numbers from 0."""
    labels = set(labels)
    indices = {label_of(name) or name: index for index, name in enumerate(classes)}
    indices |= {name: index for index, name in enumerate(classes)}
    # A manifest's names have their control characters spelt out, and a source's have not.
    spelt_out = {printable(name): index for name, index in indices.items()}
    for label in labels - indices.keys():
        if printable(label) in spelt_out:
            indices[label] = spelt_out[printable(label)]
    if labels <= indices.keys():
        return indices
    if all(label.isdecimal() and int(label) < len(classes) for label in labels):
        return {label: int(label) for label in labels}
    unknown = sorted_classes(labels - indices.keys())[-1]
    raise UserError(
        f"{where} has the label {unknown!r}. Labels must all be among the {len(classes)} class names, or all "
        f"be indices from 0 to {len(classes) - 1}. {suggest(unknown, map(printable, classes))}"
    )
