"""The line in which a command ends when the fault is not the program's."""

from scoresteer.errors import UserError, disk_full, exhausted_memory

SMALLER_BATCHES = (
    "In training, raise trainer.accumulate_grad_batches or set execution.checkpoint_activations=true; "
    "in sampling and scoring, lower --batch-size or evaluation.batch_size."
)
OUT_OF_MEMORY = {
    "GPU": f"The GPU ran out of memory. {SMALLER_BATCHES} A large model may need trainer.strategy=fsdp.",
    "host": (
        "This machine ran out of memory. Ask for more (under SLURM, --directive=--mem=SIZE), or use less. "
        f"{SMALLER_BATCHES}"
    ),
}
LOST_RANK = (
    "If it gave no reason, it was killed, most often for running out of memory: ask for more "
    "(under SLURM, --directive=--mem=SIZE), then run the same command again."
)


def explain(error: Exception) -> str | None:
    """Return the cause and the remedy, or None for an error whose traceback is needed to mend the program."""
    memory = exhausted_memory(error)
    if isinstance(error, UserError):  # it may blame a file for what lack of memory did
        return f"{error} {OUT_OF_MEMORY[memory]}" if memory else str(error)
    if memory:
        return OUT_OF_MEMORY[memory]
    if full := disk_full(error):
        return str(full)
    if isinstance(error, OSError):
        return str(error)
    if isinstance(error, RuntimeError) and "gloo" in str(error) and " by peer" in str(error):
        return f"Another rank has ended. {LOST_RANK}"
    return None
