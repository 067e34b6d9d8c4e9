"""Items from a tree of files: by its metadata table if it has one, else by the names of its folders."""

import posixpath
import unicodedata
from functools import partial
from pathlib import Path

from scoresteer.datamodules.samples.images import EXTENSIONS
from scoresteer.datamodules.samples.labels import CLASSES_FILE, parse_classes
from scoresteer.datamodules.sources.items import SPLITS, File, Item, Source
from scoresteer.datamodules.sources.tables import TABLES, table_items
from scoresteer.datamodules.sources.trees import Tree, beside
from scoresteer.errors import UserError
from scoresteer.terminal import printable

Paths = dict[str, list[str]]  # The parts of each name that still matter.


def tree_source(tree: Tree, where: object, columns: dict[str, str]) -> Source:
    tree = dict(sorted((unicodedata.normalize("NFC", name), file) for name, file in tree.items()))
    names = {name: posixpath.basename(name).lower() for name in tree}
    lists = [tree[name] for name in tree if names[name] == CLASSES_FILE]
    tables = [name for name in tree if names[name] in (f"metadata{suffix}" for suffix in TABLES)]
    items = _listed(tree, tables, columns) if tables else _by_folder(tree, where)
    return Source(items, parse_classes(lists[0].read(), lists[0].name) if len(lists) == 1 else None)


def _member(tree: Tree, table: str, name: str) -> File:
    """The file that a table names. One in an archive can name nothing outside it."""
    if tree[table].member is None:
        return beside(Path(str(tree[table].path)), name)
    path = unicodedata.normalize("NFC", posixpath.normpath(posixpath.join(posixpath.dirname(table), name)))
    return tree.get(path) or File(f"{printable(name)}, listed in {tree[table].name}", None)


def _listed(tree: Tree, tables: list[str], columns: dict[str, str]) -> list[Item]:
    """Hugging Face's layout: one table at the top, or one in the folder of each split."""
    folders = [posixpath.dirname(table) for table in tables]
    if len(set(folders)) < len(folders):
        raise UserError(
            f"{' and '.join(tree[t].name for t in tables[:2])} both list images. Pack one of them."
        )
    items = []
    for table, folder in zip(tables, folders, strict=True):
        split = SPLITS.get(posixpath.basename(folder).lower(), "train") if len(tables) > 1 else "train"
        items += table_items(tree[table], partial(_member, tree, table), columns, split)
    return items


def _by_folder(tree: Tree, where: object) -> list[Item]:
    """The first folder is the class, after any wrapping folder and any train/validation/test folder."""
    paths = _unwrapped({name: name.split("/") for name in tree if is_image(name)})
    if not paths:
        found = f", only files such as {printable(next(iter(tree)))}" if tree else ""
        raise UserError(f"{where} has no images{found}. To pack a table or an array, give that file itself.")
    captions = {name[:-4]: file for name, file in tree.items() if name.lower().endswith(".txt")}
    items = []
    for split, members in _by_split(paths, where).items():
        loose = [name for name, path in members.items() if len(path) == 1]
        if 0 < len(loose) < len(members):
            raise UserError(f"{tree[loose[0]].name} lies beside the class folders. Move it into one or away.")
        for name, path in members.items():
            caption = captions.get(name.rpartition(".")[0]) or captions.get(name)
            items.append(Item(tree[name].name, tree[name], None if loose else path[0], caption, split=split))
    return items


def is_image(name: str) -> bool:
    return name.rpartition(".")[2].lower() in EXTENSIONS


def _by_split(paths: Paths, where: object) -> dict[str, Paths]:
    """A lone folder called "train" is a class, like "truck"."""
    tops = {path[0] for path in paths.values()}
    named = {top for top in tops if top.lower() in SPLITS}
    if len(named) < 2:
        return {"train": paths}
    if tops - named:
        stray = printable(min(tops - named))
        raise UserError(f"{where} has {stray} beside its split folders. Give the training folder.")
    splits: dict[str, Paths] = {}
    for name, path in paths.items():
        splits.setdefault(SPLITS[path[0].lower()], {})[name] = path[1:]
    return splits


def _unwrapped(paths: Paths) -> Paths:
    depth = len(posixpath.commonprefix([path[:-1] for path in paths.values()]))
    return {name: path[depth:] for name, path in paths.items()}
