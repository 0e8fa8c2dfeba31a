// Copies a box through the load and store functions. A thread's loads are all under way before its first store.

// Along the kernel's axis PICKING, each element is a multiple of some element of the source's line.
struct Pick { complex128 weight; double position, unused; };

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments a) {
    follow_earlier_kernel();
    Stored values[EACH];
    int64 at[EACH][AXES];
    bool inside[EACH];
#pragma unroll
    for (int e = 0; e < EACH; e++) {
        uint32 number = (blockIdx.x * EACH + e) * BLOCK + threadIdx.x;
        locate<SOURCE>(a, number, at[e]);
        inside[e] = number < a.count;
        if constexpr (TILED) inside[e] = inside[e] && at[e][0] < a.extents[0] && at[e][1] < a.extents[1];
        if (!inside[e]) continue;
        const char* address = address_of<SOURCE>(a, at[e]);
#if PICKING >= 0
        address += (int64(((const Pick*)a.twiddles)[at[e][PICKING]].position) - at[e][PICKING]) * a.strides[SOURCE][PICKING];
#endif
        values[e] = *(const Stored*)address;
    }
#pragma unroll
    for (int e = 0; e < EACH; e++) {
        if (!inside[e]) continue;
        Result* where = (Result*)address_of<TARGET>(a, at[e]);
#if PICKING >= 0
        complex128 weight = ((const Pick*)a.twiddles)[at[e][PICKING]].weight;
        complex128 product = weight.re == 0 && weight.im == 0 ? weight : weight * np::cast<complex128>(values[e]);
        *where = REAL_RESULT ? np::cast<Result>(product.re) : np::cast<Result>(product);
#elif ADDING
        *where = *where + values[e];
#else
        *where = on_store(on_load(values[e], at[e], a.lower, a.load), at[e], a.lower, a.store);
#endif
    }
}
