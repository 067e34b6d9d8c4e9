"""W&B, as a copy of the run folder that can fail without harm."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import wandb
from pytorch_lightning.loggers import WandbLogger

from scoresteer.records.run import Run
from scoresteer.settings.job import Wandb, without_secrets
from scoresteer.watchdog import patient

log = logging.getLogger(__name__)

AXIS = "trainer/global_step"  # W&B's own step cannot go back, as a resumed run's must
PATIENCE = 30.0  # seconds that W&B may take to start, answer or finish
HEARTBEAT = 60.0  # seconds between checks of the connection
_reported: set[str] = set()


@contextmanager
def harmless(doing: str) -> Iterator[None]:
    """Turn any error of the block into one warning, which says what W&B was `doing`."""
    try:
        yield
    except Exception as error:
        if doing not in _reported:
            log.warning("W&B failed while %s (%s). The run folder still gets everything.", doing, error)
        _reported.add(doing)


def server_answers() -> bool:
    try:
        _ = wandb.Api(timeout=int(PATIENCE)).default_entity  # the smallest query that needs the login
    except Exception:
        return False
    return True


class Mirror(WandbLogger):
    """Lightning's W&B logger, whose failures do not stop the job."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with harmless("logging"):
            super().log_metrics(metrics, step)

    def summarise(self, figures: Mapping[str, float]) -> None:
        """Show these figures for the run in W&B's tables of runs."""
        with harmless("logging"):
            self.experiment.summary.update(dict(figures))

    def is_online(self) -> bool:
        return self.experiment.settings.mode == "online"

    @patient()
    def alert(self, title: str, text: str) -> bool:
        """Send an alert, and return whether it went to a server that answers. Offline it is only recorded."""
        # W&B retries an alert for hours, and no timeout lets the job finish meanwhile.
        if self.is_online() and not server_answers():
            log.warning("W&B cannot be reached, so the alert %r was not sent.", title)
            return False
        with harmless("sending an alert"):
            self.experiment.alert(title, text, "WARN")
            return self.is_online()
        return False


def _watch_connection(run: Run, ended: threading.Event) -> None:
    """Log each loss and return of the connection: W&B's helper process retries without a word."""
    connected = True
    while not ended.wait(HEARTBEAT):
        answers = server_answers()
        if ended.is_set():
            return
        if connected and not answers:
            log.warning("The connection to W&B is lost. It keeps trying, and %s gets everything.", run.path)
        if answers and not connected:
            log.warning("The connection to W&B is back.")
        connected = answers


@contextmanager
def mirrored(run: Run, settings: Wandb, job: str) -> Iterator[list[Mirror]]:
    """Yield the logger of this run's `job`, if W&B is wanted and starts. Its id is the run's for life."""
    experiment = None if settings.mode == "disabled" else _start(run, settings, job)
    if experiment is None:
        yield []
        return
    mirror = Mirror(experiment=experiment)
    ended = threading.Event()
    if mirror.is_online():
        threading.Thread(target=_watch_connection, args=(run, ended), daemon=True).start()
    failed = True
    try:
        yield [mirror]
        failed = False
    finally:
        ended.set()
        _finish(experiment, run, failed)


@patient()
def _finish(experiment: wandb.Run, run: Run, failed: bool) -> None:
    folder = run.path / "wandb" / Path(experiment.dir).parent.name
    with harmless("finishing"):
        try:
            experiment.finish(int(failed))
        except TimeoutError:
            log.warning("W&B did not get all of this job's figures. Send them with `wandb sync %s`.", folder)
    with harmless("finishing"):
        wandb.teardown()  # or it would run at exit, where its errors cannot be caught


def modes(settings: Wandb) -> list[Literal["online", "offline", "disabled"]]:
    """Return the modes to try, in order."""
    asked = os.environ.get("WANDB_MODE", "online")
    if asked == "disabled":
        return ["disabled"]
    if settings.mode == "auto" and asked == "online":
        with harmless("looking for a login"):
            if wandb.login(prompt=False, verify=False):
                return ["online", "offline"]
    return ["offline"]


@patient()
def _start(run: Run, settings: Wandb, job: str) -> wandb.Run | None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would use the network even when offline
    os.environ.setdefault("WANDB_SILENT", "true")
    identity = run.update_identity()  # a copied run gets its own id here, if training has not given it one
    name = settings.name or run.path.name
    suffix = "" if job == "train" else f"-{job}"
    for mode in modes(settings):
        with harmless(f"starting {mode}"):
            experiment = wandb.init(
                **settings.model_dump(include={"project", "entity", "tags"}),
                id=identity["id"] + suffix,
                name=name + suffix,
                group=f"{name}-{identity['id']}",
                job_type=job,
                config=without_secrets(identity["config"]),
                dir=run.lasting_path,
                mode=mode,
                resume="allow",  # offline too: `wandb sync` then appends this job, and overwrites no other
                settings=wandb.Settings(
                    console="off",
                    init_timeout=PATIENCE,
                    finish_timeout=PATIENCE,
                    finish_timeout_raises=True,
                    # Each of these can hold a token: the command line and SLURM's variables, the git
                    # remote, and the diff of the working tree.
                    x_disable_meta=True,
                    disable_git=True,
                    save_code=False,
                ),
            )
            experiment.define_metric("*", step_metric=AXIS)
            log.info("W&B: %s", experiment.url if mode == "online" else f"{mode}, in {run.path / 'wandb'}")
            return experiment
    return None
