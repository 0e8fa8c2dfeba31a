#!/bin/sh
# Runs cases under Slurm. Options to sbatch replace the ones below:
#
#     sbatch -N 4 --ntasks-per-node 64 launch/slurm.sh [CASE...] [--json FILE]
#     sbatch -N 4 --ntasks-per-node 4 --gpus-per-node 4 launch/slurm.sh [CASE...]
#
# SLURM_MPI_TYPE must suit the MPI library: pmi2 for MPICH, pmix for Open MPI. `srun --mpi=list` shows the choices.
# Run with Slurm 22.05 on one node without GPUs.
#
#SBATCH --job-name=distfft
#SBATCH --time=00:30:00
set -eu
# A node's ranks take its GPUs in turn. Hiding the others from a rank would cut the direct links between them.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" ${SLURM_JOB_GPUS:+--gpu-bind=none} \
    distfft run "$@"
