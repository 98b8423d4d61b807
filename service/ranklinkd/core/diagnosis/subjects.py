"""Finds the job that a caller names, among those that it may see."""

from ranklink.errors import InvalidArgument
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joiner, Joining
from ranklinkd.core.records.values import Labels, Viewer
from ranklinkd.core.state.tables import Generation


def find_subject(
    operation: str, job: str, viewer: Viewer, jobs: Jobs, joining: Joining
) -> Generation | Joiner:
    """The job's newest generation or, if one is still forming, a rank that is joining it.

    `job` is a name or, failing that, a Slurm job id. That stands for the oldest of its jobs that
    has not ended, since a trainer starts others on the side, as for weight sync.
    """
    subjects: list[tuple[str, Generation | Joiner]] = [
        (generation.roster.job, generation)
        for generation in (*jobs.ended.values(), *jobs.running.values())
        if viewer.sees(generation.uids, generation.id)
    ]
    joiners = (each for each in joining.joiners.values() if not each.request.replace)
    subjects += [(each.job.name, each) for each in joiners if viewer.sees(each.uids)]
    if subject := dict(subjects).get(job):
        return subject
    matches = [each for _, each in subjects if job.strip() in _slurm_ids(each.labels)]
    if matches:
        current = (each for each in matches if isinstance(each, Joiner) or each.id in jobs.running)
        return next(current, matches[-1])
    names = ", ".join(map(repr, list(dict(subjects))[-8:])) or "there is none"
    expected = f"a job on this node that this user may see ({names})"
    raise InvalidArgument.of(operation, "job", job, expected)


def _slurm_ids(labels: Labels) -> set[str]:
    """As squeue and sacct write them: JOB or ARRAY_TASK, each with or without .STEP."""
    given = dict(labels)
    ids = {given.get("slurm_job_id", "")} - {""}
    if array := given.get("slurm_array_job_id"):
        ids.add(f"{array}_{given.get('slurm_array_task_id', '')}")
    step = given.get("slurm_step_id")
    return ids | {f"{each}.{step}" for each in ids if step}
