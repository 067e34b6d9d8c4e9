"""Whether a run would reach W&B. It starts no W&B run, and finds no fault: training never needs W&B."""

from scoresteer.callbacks.wandb import modes, server_answers
from scoresteer.records.diagnosis import Outcome, note, ok
from scoresteer.settings.job import Wandb

SYNCING = "`wandb sync RUN/wandb/offline-run-*` sends an offline run later."


def check_wandb() -> Outcome:
    mode = modes(Wandb())[0]
    if mode == "disabled":
        return ok("WANDB_MODE turns W&B off.")
    if mode == "offline":
        return note(
            "Runs log to W&B offline, since there is no login or WANDB_MODE says so.",
            f"For live charts, run `wandb login` and unset WANDB_MODE. {SYNCING}",
        )
    if not server_answers():
        return note(
            "W&B's server does not answer, or refuses your login.",
            f"Try `wandb login --verify`. A node with no internet needs HTTPS_PROXY, or wandb.mode=offline. "
            f"{SYNCING}",
        )
    return ok("W&B's server answers, and accepts your login.")
