"""The config: a preset or a YAML file, with overrides from the command line."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from scoresteer.errors import UserError, suggest
from scoresteer.launch.bounded_yaml import DEEPEST, NotYAML, load_yaml
from scoresteer.models import unread
from scoresteer.models.tasks import find_task, task_of
from scoresteer.records.run import Run
from scoresteer.settings import finetuning as tuning
from scoresteer.settings import steering
from scoresteer.settings.config import Config, flatten
from scoresteer.settings.data import BUNDLED, Data
from scoresteer.settings.section import SECRET, Section, types_of
from scoresteer.settings.urls import check_url
from scoresteer.trusted import is_code

PRESETS = Path(str(resources.files("scoresteer.launch") / "presets"))
LARGEST = 2**20  # bytes of a config file

# Keys that name a file or folder. Those that could also be a hub id count as one only if it exists.
PATHS = ("data.path", "data.validation")
PATHS_OR_IDS = ("base", "data.autoencoder", "data.text_encoder", "evaluation.weights", "ip_adapter.encoder")
# What a base's data lends to a job that names no data of its own.
INHERITED = ("path", "validation", "size", "channels", "flip", "autoencoder", "fields")
# No job reads all of these, so a file that has them all lists every key, as a run's config.yaml does.
LISTED_BY_RUNS = {"model", "predictor", "h", "lora", "adapter", "controlnet", "ip_adapter"}
# Sections of keyword arguments for the user's own code, whose types are unknown.
UNTYPED = ("model.arguments.", "objective.")
# What a job script runs, or passes to sbatch.
JOB_LINES = (SECRET, "slurm.directives")


class Keys(dict[str, Any]):
    """Values by dotted key, and where they came from. The rest are a preset's, and may go unread.

    `written` are those of overrides and of the user's own file. `listed` are those of a file that lists
    every key: a run wrote it, and the user may have edited it.
    """

    def __init__(
        self, values: Mapping[str, Any], written: Iterable[str] = (), listed: Iterable[str] = ()
    ) -> None:
        super().__init__(values)
        self.written = self.keys() & set(written)
        self.listed = self.keys() & set(listed)

    def overridden(self, changes: Mapping[str, Any]) -> "Keys":
        """Return these keys with `changes`, each in place of whatever lay under it or held it."""
        kept = {
            key: value
            for key, value in self.items()
            if not any(key.startswith(f"{changed}.") or changed.startswith(f"{key}.") for changed in changes)
        }
        return Keys(kept | dict(changes), [*self.written, *changes], self.listed)


def read_keys(source: str, overrides: Sequence[str] = ()) -> Keys:
    """Return the dotted keys of a file or preset, with `key=value` overrides applied."""
    keys = _read_source(source)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            check_url("An override", override)
            raise UserError(f"{override!r} is not an override. Write key=value, such as optimizer.lr=1e-4.")
        value = _value(key, text)
        is_emptied = value == {} and dict in types_of(Config, key)
        keys = keys.overridden({key: value} if is_emptied else flatten({key: value}))
    for key, value in keys.items():  # now, before any message can repeat a value
        _check_urls(key, value)
    return keys


def _read_source(source: str) -> Keys:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = Path(source).expanduser()
    if not path.is_file():
        check_url("CONFIG", source)
        if source not in presets:
            raise UserError(f"{source!r} is neither a config file nor a preset. {suggest(source, presets)}")
        return Keys(flatten(read_file(presets[source])))
    values = read_file(path)
    keys = {key: value for key, value in flatten(values).items() if value is not None or not _is_section(key)}
    if not values.keys() >= LISTED_BY_RUNS:
        return Keys(keys, written=keys)
    # Formats 1 and 2, which have no pins, stored unread values as they were given.
    return Keys(keys, listed=keys if "pins" in values else ())


def _is_section(key: str) -> bool:
    """A section with nothing under it is YAML's null."""
    return any(issubclass(kind, Section | dict) for kind in types_of(Config, key))


def read_file(path: Path) -> dict[str, Any]:
    """Return the nested values of a config file."""
    if path.stat().st_size > LARGEST:
        raise UserError(f"{path} is over 1 MB, too large for a config. Give a YAML file or a preset's name.")
    values = load_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold `key: value` lines, such as `seed: 0`.")
    return values


def _value(key: str, text: str) -> Any:
    """Return an override's value as a YAML file would give it, except that names and paths need no quotes."""
    kinds = types_of(Config, key)
    is_untyped = not kinds and key.startswith((*UNTYPED, "trainer."))
    is_collection = text[:1] + text[-1:] in ("[]", "{}")
    if (str in kinds or key.startswith("pins.")) and text != "null" and not is_collection:
        return text
    try:
        value = load_yaml(text, key)
    except NotYAML:
        return text  # a brace pattern or a glob, then
    is_count = int in kinds and type(value) in (int, float)  # such as 1e5
    is_null = value is None and text in ("null", "Null", "NULL", "~")
    return value if is_untyped or is_collection or is_count or is_null else text


def _check_urls(key: str, value: Any) -> None:
    if key == SECRET:
        return
    if isinstance(value, str):
        check_url(key, value)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_urls(key, item)


def build_config(keys: Keys) -> Config:
    """Return the checked config of a training job. Paths become absolute, so it works from any folder."""
    return build_configs(keys, [{}])[0]


def build_configs(keys: Keys, choices: Sequence[Mapping[str, Any]]) -> list[Config]:
    """Return a config for each choice of a sweep's values.

    A swept key must have an effect in every run, and any other key that the user wrote in at least one.
    """
    members = [keys.overridden(chosen) for chosen in choices]
    configs = [_built(member) for member in members]
    reasons = [_why_ignored(member, config) for member, config in zip(members, configs, strict=True)]
    for chosen, found in zip(choices, reasons, strict=True):
        for key, reason in found.items():
            if key in chosen or all(key in others for others in reasons):
                raise UserError(f"{key} would have no effect: {reason}. Leave it out.")
    return [unread.in_effect(config) for config in configs]


def _why_ignored(keys: Keys, config: Config) -> dict[str, str]:
    """Return the reason for each of the user's keys that the config does not read."""
    by_choices = list(unread.by_choices(config))
    reasons: dict[str, str] = {}
    for found in (*by_choices, *unread.by_circumstances(config)):
        for key in sorted(keys.written):
            if keys[key] is not None and unread.within(key, found.parts):
                reasons.setdefault(key, found.reason)
    if keys.listed:  # a run lists the default for what it did not read, so another value is an edit
        given, in_effect = flatten(config.model_dump(mode="json")), flatten(unread.in_effect(config).plain())
        edited = [key for key in sorted(keys.listed) if given.get(key) != in_effect.get(key)]
        switched_off = [part for found in by_choices if found.switch in keys.written for part in found.parts]
        for found in by_choices:
            for key in edited:
                if unread.within(key, found.parts) and not unread.within(key, switched_off):
                    reasons.setdefault(key, found.reason)
    return reasons


def _built(keys: Keys) -> Config:
    nested: dict[str, Any] = {"data": {}}
    for key, value in _completed(keys).items():
        # The name of a pin may hold dots.
        *sections, name = key.split(".", 1 if key.startswith("pins.") else -1)
        if len(sections) >= DEEPEST:
            raise UserError(f"The key {key[:60]}... nests too deeply: the limit is {DEEPEST} levels.")
        place = nested
        for depth, section in enumerate(sections):
            if not isinstance(place := place.setdefault(section, {}), dict):
                raise UserError(
                    f"{'.'.join(sections[: depth + 1])!r} has a value, so {key!r} cannot be set too."
                )
        _check_urls(key, value)  # also of the data that a base lends
        place[name] = _anchored(key, value)
    config = Config(**nested)
    config._own_lines = tuple(key for key in JOB_LINES if key in keys.written)
    if config.trainer.max_steps is None and config.trainer.max_time is None:
        raise UserError("Training needs a budget: set trainer.max_steps or trainer.max_time.")
    task = task_of(config)
    if config.trainer.strategy == "fsdp" and not task.can_shard:
        raise UserError(f"The task {config.task!r} runs under DDP only. Leave out trainer.strategy.")
    if task.options:
        config = config.model_copy(
            update={"objective": task.options(**config.objective).model_dump(mode="json")}
        )
    task(unread.in_effect(config)).check()
    return config


def _completed(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, checked against the task, with the base's data where they name none."""
    name = str(keys.get("task", "dsm"))
    task = find_task(name, bool(keys.get("base")), bool(keys.get("reward")))
    for key in ("base", "reward"):
        if key in task.needs and not keys.get(key):
            raise UserError(f"The task {name!r} needs the key {key!r}: add {key}=VALUE.")
        if keys.get(key) and key not in task.needs:
            raise UserError(f"The task {name!r} has no use for {key!r}. Remove it, or choose another preset.")
    if not keys.get("base") and (keys.get("base_step") or keys.get("base_digest")):
        raise UserError(f"The task {name!r} has no base to pin. Remove base_step and base_digest.")
    if keys.get("data.path") or not keys.get("base"):
        return dict(keys)
    return _lent_data(str(keys["base"]), task.needs_samples) | dict(keys)


def _lent_data(base: str, needs_samples: bool) -> dict[str, object]:
    """Return the keys of the base's data, for a job that names none of its own."""
    run = Run(base)
    data = run.describe()["config"]["data"] if run.exists() else None
    if not needs_samples and (data is None or Data(path=data["path"]).is_arrays):
        return {"data.path": tuning.NO_DATA}
    if data is None:
        raise UserError(f"base={base} is not a run, so it lends no data. Check it, or set data.path.")
    return flatten({"data": {name: data[name] for name in INHERITED}})


def _anchored(key: str, value: Any) -> Any:
    if isinstance(value, str) and (key in ("reward", "model.network") or (key == "task" and is_code(value))):
        return steering.anchored_reward(value)
    if key == "data.path" and value == tuning.NO_DATA:
        return value
    if not isinstance(value, str) or not value or "://" in value or value.startswith((BUNDLED, "pipe:")):
        return value
    path = Path(value).expanduser()
    return str(path.absolute()) if key in PATHS or (key in PATHS_OR_IDS and path.exists()) else value
