// The entry point of a kernel that transforms lines.
#if SWEEPS == 1
extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, LEAST_BLOCKS) kernel(const only::Arguments a) {
    follow_earlier_kernel();
    extern __shared__ only::Value shared[];
    only::transform(a, {blockIdx.x * only::LINES_PER_BLOCK, uint32(a.count)}, shared);
}
#else
// Two sweeps in one launch, the second a few slices behind the first, so that it finds its input in the L2 cache.
// Blocks draw their tasks in order and wait only for earlier tasks, which are under way. So none waits for ever.
struct Arguments {
    first::Arguments a;
    second::Arguments b;
    uint64* counters;  // tasks drawn, then each slice's finished blocks of the first sweep; they only ever grow
    uint32 slices, lag, lines[2], blocks[2];
};

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, LEAST_BLOCKS) kernel(const Arguments p) {
    follow_earlier_kernel();
    extern __shared__ first::Value shared[];
    __shared__ uint32 drawn;
    const uint32 round = p.blocks[0] + p.blocks[1];
    if (threadIdx.x == 0) {
        const uint64 ticket = atomicAdd(p.counters, 1ull), launches = ticket / gridDim.x;
        const uint32 task = drawn = ticket - launches * gridDim.x;
        if (task % round >= p.blocks[0] && task / round >= p.lag) {
            const volatile uint64* finished = p.counters + 1 + task / round - p.lag;
            while (*finished != (launches + 1) * p.blocks[0]) {}
            __threadfence();
        }
    }
    __syncthreads();
    uint32 slice = drawn / round, block = drawn % round;
    if (block < p.blocks[0]) {
        uint32 start = slice * p.lines[0], end = np::minimum(start + p.lines[0], uint32(p.a.count));
        if (slice >= p.slices) return;
        if ((start += block * first::LINES_PER_BLOCK) < end) first::transform(p.a, {start, end}, shared);
        __syncthreads();
        if (threadIdx.x == 0) __threadfence(), atomicAdd(p.counters + 1 + slice, 1ull);
    } else if (slice >= p.lag) {
        uint32 start = (slice - p.lag) * p.lines[1], end = np::minimum(start + p.lines[1], uint32(p.b.count));
        if ((start += (block - p.blocks[0]) * second::LINES_PER_BLOCK) < end) second::transform(p.b, {start, end}, shared);
    }
}
#endif
