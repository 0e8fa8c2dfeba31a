#!/bin/sh
# Runs cases under the mpirun on PATH, with one rank per core:
#
#     launch/mpirun.sh RANKS [CASE...] [--json FILE]
#
# MPIRUN names another launcher, and MPIRUN_FLAGS replaces the binding, say with a host file.
# For GPUs, start one rank for each: a node's ranks take its visible GPUs in turn.
set -eu
ranks=${1:?usage: mpirun.sh RANKS [CASE...]}
shift
# shellcheck disable=SC2086 # the flags are several words
exec "${MPIRUN:-mpirun}" ${MPIRUN_FLAGS---bind-to core} -n "$ranks" distfft run "$@"
