// The kernel that calls a C++ callback for each element of a tile. It has the parameters of a generated one.

struct distfft_call { int64 buffer, function, data; distfft_real scale; };

// As `pack_parameters` lays out the expression's constants and its table.
struct distfft_parameters { int64 function, padding; distfft_real scale; alignas(16) int64 data; int64 data_length; };

extern "C" void distfft_kernel(const distfft_step* step, const char* task, char* scratch, int64 lane, int64 row, int64 valid) {
    const int64* arguments = *(const int64**)(scratch - distfft_header_bytes);
    const auto& given = *(const distfft_parameters*)(arguments[step->parameters] + step->parameters_offset);
    const int64* place = distfft_loads ? &step->reader_base : &step->writer_base;  // base, column, lane and row strides
    const distfft_call call{arguments[place[0]], given.function, given.data_length ? given.data : 0, given.scale};
    const int64 start = *(const int64*)(task + place[1]) + lane * place[2] + row * place[3];
    const int64 next_lane = place[2] / distfft_itemsize, count = step->count;
    const int64* offsets = (const int64*)(distfft_loads ? step->reader_table : step->writer_table);
    const unsigned* slots = (const unsigned*)(distfft_loads ? step->writer_table : step->reader_table);
    for (int64 element = 0; element < count; element++, slots += distfft_parts) {
        distfft_real reals[distfft_parts][distfft_lanes] = {};
        const int64 first = (start + offsets[element]) / distfft_itemsize;
        if (!distfft_loads) for (int part = 0; part < distfft_parts; part++) memcpy(reals[part], scratch + slots[part], sizeof reals[0]);
        for (int64 line = 0; line < valid; line++) {
            const int64 offset = first + line * next_lane;
            distfft_element value;
            for (int part = 0; part < distfft_parts; part++) ((distfft_real*)&value)[part] = reals[part][line];
            DISTFFT_VISIT;
            for (int part = 0; part < distfft_parts; part++) reals[part][line] = ((distfft_real*)&value)[part];
        }
        if (distfft_loads) for (int part = 0; part < distfft_parts; part++) memcpy(scratch + slots[part], reals[part], sizeof reals[0]);
    }
}

#undef DISTFFT_VISIT
