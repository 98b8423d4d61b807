"""The labels that tie a job to its launcher, pod and user in listings and logs."""

import getpass
import os
from contextlib import suppress

from ranklink._base.environment import variable

_MAX_LENGTH = 256
_VARIABLES = {
    "slurm_job_id": "SLURM_JOB_ID",
    "slurm_step_id": "SLURM_STEP_ID",
    "slurm_array_job_id": "SLURM_ARRAY_JOB_ID",
    "slurm_array_task_id": "SLURM_ARRAY_TASK_ID",
    "pbs_job_id": "PBS_JOBID",
    "lsf_job_id": "LSB_JOBID",
    "torchrun_run_id": "TORCHELASTIC_RUN_ID",
    "namespace": "POD_NAMESPACE",
    "pod": "POD_NAME",
}


def find() -> dict[str, str]:
    labels = {label: variable(name) for label, name in _VARIABLES.items()}
    if variable("KUBERNETES_SERVICE_HOST"):
        labels["pod"] = labels["pod"] or variable("HOSTNAME")
    # A container's uid may have no name.
    with suppress(KeyError, OSError):
        labels["user"] = getpass.getuser()
    return {
        label: os.fsencode(text).decode(errors="replace")[:_MAX_LENGTH]
        for label, text in labels.items()
        if text
    }
