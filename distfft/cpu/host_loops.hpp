// The loops that call a callback on the CPU. `distfft_visit` loads or stores one element, and comes first.

// One line, contiguous in scratch.
extern "C" int64 distfft_line(distfft_element* from, distfft_element* to, int64 count, const int64* start, int64 axis,
                              const distfft_parameters* parameters) {
    const distfft_call call = parameters->call;
    const int64 offset = parameters->offset(start), step = parameters->strides[axis];
    distfft_element* line = distfft_loads ? to : from;
    if (step == 1) for (int64 j = 0; j < count; j++) distfft_visit(call, offset + j, line[j]);
    else for (int64 j = 0; j < count; j++) distfft_visit(call, offset + j * step, line[j]);
    if (step == 1) {
        // The next line is likely as far on as this one was. It arrives while it is being transformed.
        static thread_local int64 last;
        const int64 next = call.buffer + (2 * offset - last) * distfft_itemsize, size = count * distfft_itemsize;
        for (int64 done = 0; done < size && done < 4096; done += 64) __builtin_prefetch((const void*)(next + done), !distfft_loads);
        last = offset;
    }
    return 0;
}

// A tile whose lines lie along `axis`, though the array is faster along `across`. The tile's strides are in bytes.
extern "C" int64 distfft_tile(char* tile, const int64* strides, const int64* corner, const int64* extent, int64 axis,
                              int64 across, const distfft_parameters* parameters) {
    const distfft_call call = parameters->call;
    const int64 step = parameters->strides[across], jump = parameters->strides[axis];
    const int64 width = extent[across], pitch = strides[across], length = extent[axis];
    int64 offset = parameters->offset(corner), index[64] = {};
    for (;;) {
        for (int64 k = 0; k < length; k++) {
            // The processor does not foresee jumps between pages.
            const int64 ahead = call.buffer + (offset + (k + 4) * jump) * distfft_itemsize;
            for (int64 j = 0; j < width && k + 4 < length; j += 64 / distfft_itemsize)
                __builtin_prefetch((const void*)(ahead + j * step * distfft_itemsize), !distfft_loads);
            for (int64 j = 0; j < width; j++)
                distfft_visit(call, offset + k * jump + j * step, ((distfft_element*)(tile + j * pitch))[k]);
        }
        int64 other = 0;
        for (; other < parameters->axes; other++) {
            if (other == axis || other == across) continue;
            const int64 move = ++index[other] < extent[other] ? 1 : (index[other] = 0, 1 - extent[other]);
            tile += move * strides[other], offset += move * parameters->strides[other];
            if (index[other]) break;
        }
        if (other == parameters->axes) return 0;
    }
}
