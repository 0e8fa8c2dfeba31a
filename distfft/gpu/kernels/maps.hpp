// What the kernels of a fused function share: their argument, and the way that a map's reductions leave them.
struct Arguments {
    MapParameters parameters;
    char* arrays[ARRAYS + 1];  // that the map loads and stores, then its totals
    char* fields;
    const int64* pieces;
    const char* twiddles;
    double* partials;  // a count of the blocks that have finished, then their results
    int64 lower[AXES];
};

typedef int64 Place[AXES];

INLINE void prefetch(const void* address) {
#ifdef __CUDACC_RTC__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// The map works on several elements at once, so that all of its loads are under way together.
#define EACH_ELEMENT _Pragma("unroll") for (int e = 0; e < COUNT; e++) if (used[e])

template <Reduction... KINDS>
struct TotalsOf {
    static constexpr int COUNT = sizeof...(KINDS);
    double values[COUNT + 1] = {identity(KINDS)...};

    // The last block to finish combines the results of all, so a sum does not depend on the order in which they ran.
    INLINE void finish(const Arguments& a, double* room) {
        if constexpr (COUNT > 0) {
            constexpr Reduction kinds[] = {KINDS...};
            volatile double* results = a.partials + 1;
#pragma unroll
            for (int r = 0; r < COUNT; r++) {
                double total = block_total(kinds[r], values[r], room);
                if (threadIdx.x == 0) results[r * GRID + blockIdx.x] = total;
            }
            __syncthreads();
            if (threadIdx.x == 0) __threadfence(), room[0] = atomicAdd((uint32*)a.partials, 1u), __threadfence();
            __syncthreads();
            if (room[0] != GRID - 1) return;
            double* totals = (double*)a.arrays[ARRAYS];
#pragma unroll
            for (int r = 0; r < COUNT; r++) {
                double total = identity(kinds[r]);
                for (int block = threadIdx.x; block < GRID; block += BLOCK) total = combined(kinds[r], total, results[r * GRID + block]);
                total = block_total(kinds[r], total, room);
                if (threadIdx.x == 0) totals[r] = combined(kinds[r], totals[r], total);
            }
            if (threadIdx.x == 0) *(uint32*)a.partials = 0;
        }
    }
};
typedef TotalsOf<REDUCTIONS> Totals;
