#!/bin/sh
# Runs a case or a folder of them under PBS Pro or OpenPBS. NOT RUN under a real PBS.
#
#     qsub -l select=4:ncpus=64:mpiprocs=64 -v CASE=cases launch/pbs.sh
#     qsub -l select=4:ncpus=4:mpiprocs=4:ngpus=4 -v CASE=cases launch/pbs.sh
#
# A node's ranks take its visible GPUs in turn. MPIEXEC_FLAGS replaces the binding to cores.
#
#PBS -N distfft
#PBS -l walltime=00:30:00
#PBS -j oe
#PBS -V
set -eu
cd "$PBS_O_WORKDIR"
# shellcheck disable=SC2086 # the flags are several words
exec mpiexec -n "$(wc -l <"$PBS_NODEFILE")" ${MPIEXEC_FLAGS---bind-to core} distfft run ${CASE:+"$CASE"}
