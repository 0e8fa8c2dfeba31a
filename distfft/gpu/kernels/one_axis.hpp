extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, LEAST_BLOCKS) kernel(const only::Arguments a) {
    extern __shared__ only::Value shared[];
    only::transform(a, {blockIdx.x * only::LINES_PER_BLOCK, uint32(a.count)}, shared);
}
