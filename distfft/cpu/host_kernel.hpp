// The kernel that calls a C++ callback for each element of a tile. It has the parameters of a generated one.

struct distfft_call { int64 buffer, function, data; distfft_real scale; };

// As `pack_parameters` lays out the expression's constants and its table.
struct distfft_parameters { int64 function, padding; distfft_real scale; alignas(16) int64 data; int64 data_length; };

__forceinline__ void distfft_visit(const distfft_call& call, int64 offset, int64 step, int64 lines, distfft_real* __restrict real, distfft_real* __restrict imag) {
    for (int64 line = 0; line < lines; line++, offset += step) {
        distfft_element value;
        distfft_real* parts = (distfft_real*)&value;
        if (!distfft_loads) parts[0] = real[line];
        if (!distfft_loads && distfft_parts == 2) parts[1] = imag[line];
        DISTFFT_VISIT;
        if (distfft_loads) real[line] = parts[0];
        if (distfft_loads && distfft_parts == 2) imag[line] = parts[1];
    }
    for (int64 line = lines; distfft_loads && line < distfft_lanes; line++) real[line] = (distfft_parts == 2 ? imag : real)[line] = 0;
}

extern "C" void distfft_kernel(const distfft_step* step, const char* task, char* scratch, int64 lane, int64 row, int64 valid) {
    const int64* arguments = *(const int64**)(scratch + distfft_arguments_place);
    const auto& given = *(const distfft_parameters*)(arguments[step->parameters] + step->parameters_offset);
    const int64* place = distfft_loads ? &step->reader_base : &step->writer_base;  // base, column, lane and row strides
    const distfft_call call{arguments[place[0]], given.function, given.data_length ? given.data : 0, given.scale};
    const int64 start = *(const int64*)(task + place[1]) + lane * place[2] + row * place[3];
    const int64 next_lane = place[2] / distfft_itemsize, count = step->count;
    const int64* offsets = (const int64*)(distfft_loads ? step->reader_table : step->writer_table);
    const unsigned* slots = (const unsigned*)(distfft_loads ? step->writer_table : step->reader_table);
    for (int64 element = 0; element < count; element++, slots += distfft_parts) {
        distfft_real *real = (distfft_real*)(scratch + slots[0]), *imag = (distfft_real*)(scratch + slots[distfft_parts - 1]);
        const int64 first = (start + offsets[element]) / distfft_itemsize;
        // A constant count lets the compiler unroll, and a constant step lets it use vectors.
        if (valid < distfft_lanes) distfft_visit(call, first, next_lane, valid, real, imag);
        else if (next_lane == 1) distfft_visit(call, first, 1, distfft_lanes, real, imag);
        else distfft_visit(call, first, next_lane, distfft_lanes, real, imag);
    }
}

#undef DISTFFT_VISIT
