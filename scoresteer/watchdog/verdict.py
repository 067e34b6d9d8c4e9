"""Whether a job hangs, and which ranks are at fault."""

from collections.abc import Sequence
from dataclasses import dataclass

from scoresteer.watchdog.vitals import Report

MOST_NAMED = 4  # ranks in one message, each of which prints its stack
RESUME = "The same command resumes from the last checkpoint."
ALLOW = "If that was honest work, raise execution.hang_seconds."


@dataclass(frozen=True)
class Verdict:
    culprits: list[int]
    message: str


def judge(reports: Sequence[Report], world: int, limit: float) -> Verdict | None:
    """Return why the job must end, or None while any rank may be working.

    Args:
        reports: Those of the ranks that this guard hears from, its own included.
        world: The number of ranks in the job.
        limit: `execution.hang_seconds`.
    """
    frozen = [report for report in reports if report.frozen >= limit]
    if frozen:
        return _blame(frozen, f"stayed frozen, as by SIGSTOP, for {limit:g} s. {RESUME}")
    if any(report.quiet + report.unheard < limit for report in reports):
        return None
    if any(report.frozen for report in reports):  # it froze a little later, and will be named shortly
        return None
    lost = [report for report in reports if report.unheard >= limit / 2]
    if lost:
        return _blame(lost, f"stopped answering: a node or its network may be down. {RESUME}")
    if len(reports) < world and any(report.waiting for report in reports):
        return None  # it may be waiting for a rank that works unseen

    last = min(report.position for report in reports)
    behind = [report for report in reports if report.position == last]
    behind = [report for report in behind if not report.waiting] or behind
    stalled = f"made no progress for {min(report.stalled for report in behind):.0f} s"
    if len(behind) == len(reports) > 1:
        stalled += ", all at the same point, as when a GPU or the network fails"
    return _blame(behind, f"{stalled}. {ALLOW} {RESUME}")


def _blame(reports: Sequence[Report], finding: str) -> Verdict:
    named = sorted(reports, key=lambda report: report.rank)[:MOST_NAMED]
    names = ", ".join(f"rank {report.rank} on {report.host}" for report in named)
    more = f" and {len(reports) - MOST_NAMED} more" if len(reports) > MOST_NAMED else ""
    return Verdict([report.rank for report in named], f"The job hung: {names}{more} {finding}")
