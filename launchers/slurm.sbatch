#!/usr/bin/env bash
# One party on each node under Slurm, with the TTP dealer on one node more:
#
#     sbatch launchers/slurm.sbatch script.py [ARGS]
#
# The nodes must share a home folder, or each have a copy of ~/.config/mpcpack/secret.
#
#SBATCH --job-name=mpcpack
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
set -euo pipefail

# The rank comes from SLURM_PROCID, and the master is the first node. The last task is the dealer.
srun --kill-on-bad-exit mpcpack party \
    --world-size $((SLURM_NTASKS - 1)) --provider TTP \
    --master-port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@"
