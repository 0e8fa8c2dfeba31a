// Reduces a strided array in double: to one result for each block, or to sums over shells of wave numbers.

// For one index along an axis: the square of its wave number, and how many modes it stands for.
struct Mode { double square, weight; };

struct Arguments {
    const char* address;
    double* results;
    const double* bounds;  // of the half-open shells
    const Mode* modes;     // of one axis after another
    int64 count, shells, extents[AXES], strides[AXES];
};

INLINE double element(const Arguments& a, int64 number, int64 (&at)[AXES]) {
    const char* address = a.address;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; axis--) {
        int64 rest = axis ? number / a.extents[axis] : 0;
        at[axis] = number - rest * a.extents[axis];
        address += at[axis] * a.strides[axis];
        number = rest;
    }
    return double(*(const Stored*)address);
}

#define FOR_EACH(number) \
    for (int64 number = int64(blockIdx.x) * BLOCK + threadIdx.x; number < a.count; number += int64(gridDim.x) * BLOCK)

#ifdef MOST_SHELLS
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments a) {
    follow_earlier_kernel();
    __shared__ double sums[MOST_SHELLS];
    for (int shell = threadIdx.x; shell < a.shells; shell += BLOCK) sums[shell] = 0;
    __syncthreads();
    FOR_EACH(number) {
        int64 at[AXES];
        double value = element(a, number, at);
        const Mode* modes = a.modes;
        Real square = 0;  // rounds as NumPy does, so that a mode on a shell's edge falls on the same side
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            square += Real(modes[at[axis]].square);
            value *= modes[at[axis]].weight;
            modes += a.extents[axis];
        }
        double size = Real(sqrt(double(square)));
        if (size < a.bounds[0] || size >= a.bounds[a.shells]) continue;
        int low = 0, high = a.shells;
        while (high - low > 1) {
            int middle = (low + high) / 2;
            if (size < a.bounds[middle]) high = middle;
            else low = middle;
        }
        atomicAdd(sums + low, value);
    }
    __syncthreads();
    for (int shell = threadIdx.x; shell < a.shells; shell += BLOCK) atomicAdd(a.results + shell, sums[shell]);
}
#else
extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments a) {
    follow_earlier_kernel();
    __shared__ double room[BLOCK];
    int64 at[AXES];
    double result = identity(KIND);
    FOR_EACH(number) result = combined(KIND, result, element(a, number, at));
    result = block_total(KIND, result, room);
    if (threadIdx.x == 0) a.results[blockIdx.x] = result;
}
#endif
