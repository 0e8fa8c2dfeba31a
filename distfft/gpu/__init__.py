"""The back end for GPUs, written once for AMD and NVIDIA. `vendor` lists what each of them supplies.

`selection` makes a `backend`, whose `resources` hold a plan's memory. `passes` turns a pass into `sweeps`:
`kernels` that `launching` starts, or calls of the vendor's `library`. `ipc` and `transports` move data between workers.
"""
