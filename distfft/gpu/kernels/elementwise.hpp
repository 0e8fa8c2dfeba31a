// Runs a fused function's map on a box, where no transform stands beside it.
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments a) {
    follow_earlier_kernel();
    extern __shared__ double room[];
    Totals totals;
    for (Number first = Number(blockIdx.x) * BLOCK * EACH + threadIdx.x; first < ITEMS; first += Number(GRID) * BLOCK * EACH) {
        Place at[EACH];
        bool used[EACH];
        Nothing flying[EACH][1];
#pragma unroll
        for (int e = 0; e < EACH; e++) used[e] = first + e * BLOCK < ITEMS, locate(first + e * BLOCK, at[e]);
        map(a, at, used, flying, totals);
    }
    totals.finish(a, room);
}
