// Sums and extremes in double. NaN spreads.
enum Reduction { SUM, MAX, MIN };

INLINE double identity(Reduction kind) {
    return kind == SUM ? 0 : np::view<double>(kind == MAX ? 0xFFF0000000000000ull : 0x7FF0000000000000ull);
}

INLINE double combined(Reduction kind, double a, double b) {
    return kind == SUM ? a + b : (kind == MAX ? a > b : a < b) || a != a ? a : b;
}

// Combines the values of a block's threads, in a fixed order. `room` is shared, with a place for each.
INLINE double block_total(Reduction kind, double value, double* room) {
    __syncthreads();
    room[threadIdx.x] = value;
    for (uint32 left = BLOCK; left > 1; left = (left + 1) / 2) {
        __syncthreads();
        if (threadIdx.x < left / 2) room[threadIdx.x] = combined(kind, room[threadIdx.x], room[threadIdx.x + (left + 1) / 2]);
    }
    __syncthreads();
    return room[0];
}
