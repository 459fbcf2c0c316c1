"""Reads a party's place from the variables that torchrun or Slurm has set."""

import os
import re

# The first name in a list such as "gpu[03-05,09]-ib,cpu7".
_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGE = re.compile(r"\[(\d+)[^\]]*\]")

RANK_VARIABLES = ["RANK", "SLURM_PROCID"]
WORLD_SIZE_VARIABLES = ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]


def first_slurm_host() -> str | None:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    first = _FIRST_HOST.match(nodes or os.environ.get("SLURM_NODELIST", ""))
    return _RANGE.sub(r"\1", first[0]) if first else None
