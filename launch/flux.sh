#!/bin/sh
# Runs cases under Flux. NOT RUN under a real Flux.
#
#     flux batch -N 4 launch/flux.sh RANKS_PER_NODE GPUS_PER_NODE [CASE...] [--json FILE]
#
# flux: --job-name=distfft
# flux: --time-limit=30m
set -eu
ranks=${1:?usage: flux.sh RANKS_PER_NODE GPUS_PER_NODE [CASE...]} gpus=${2:?give 0 GPUs per node for the CPU}
shift 2
[ "$gpus" != 0 ] || gpus=
# A node's ranks take its GPUs in turn. Hiding the others from a rank would cut the direct links between them.
exec flux run --nodes="$(flux getattr size)" --tasks-per-node="$ranks" ${gpus:+--gpus-per-node="$gpus"} \
    -o cpu-affinity=per-task -o gpu-affinity=on -o exit-on-error distfft run "$@"
