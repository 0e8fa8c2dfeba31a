// Transforms LINES lines of each arriving field, runs a map on them, and transforms the departing fields back.
//
// The lines stay in shared memory. They come in by decimation in frequency and leave by decimation in time, both in
// place, so nothing is reordered. Each stage is a loop over the butterflies of all fields, which suits any number of
// those. The FIRST radix stands next to global memory, and the LAST shares its registers with the map.
constexpr int N = POINTS, SPAN = N / FIRST, FIELDS = ARRIVALS > DEPARTURES ? ARRIVALS : DEPARTURES;
// A real line of even length is transformed as a complex one of half that length.
constexpr bool HALVED = LENGTH == 2 * N;

// Of FULL points, a truncated or padded side keeps HEAD from the start and TAIL from the end, in KEPT places.
// A place to spare is the Nyquist mode's, which holds zero.
template <int FULL, int HEAD, int TAIL, int KEPT>
struct Side {
    static INLINE bool keeps(uint32 k) { return HEAD + TAIL == FULL || k < HEAD || (TAIL && k >= FULL - TAIL); }
    static INLINE bool has_place(uint32 k) { return keeps(k) || (HEAD + TAIL < KEPT && k == HEAD); }
    static INLINE uint32 place(uint32 k) { return TAIL && k >= FULL - TAIL ? k - (FULL - KEPT) : k; }
};
typedef Side<OUTER_SIDE> Outer;  // in memory
typedef Side<INNER_SIDE> Inner;  // at the map

// A line is FIRST rows of SPAN points, a PITCH apart. Lines that lie across memory are interleaved.
constexpr int WIDTH = ACROSS ? LINES : 1, ROW = PITCH * WIDTH, FIELD = FIRST * PITCH * LINES;
INLINE uint32 start_of(uint32 line) { return ACROSS ? line : line * FIRST * PITCH; }

// An inverse transform is a forward one with the parts exchanged on the way in and out.
INLINE Value arriving(Value value) { return SPECTRAL ? value : exchanged(value); }
INLINE Value departing(Value value) { return SPECTRAL ? exchanged(value) : value; }

// One of the EACH tasks of a field's line. Neighbouring threads take neighbouring elements of global memory.
template <int EACH>
struct Task {
    uint32 field, line, j;
    bool used;
    Place at;

    INLINE Task(uint32 task, Number block) {
        field = task / (EACH * LINES);
        line = ACROSS ? task % LINES : task / EACH % LINES;
        j = ACROSS ? task / LINES % EACH : task % EACH;
        used = ITEMS % LINES == 0 || block * LINES + line < ITEMS;
        locate(block * LINES + line, at);
    }

    INLINE Stored* element(const Arguments& a, uint32 place) const {
#if PIECES
        // The line crosses several arrays. A table gives each place's strides, the field's last, then its offset.
        const int64* column = a.pieces + place;
        int64 offset = column[AXES * PIECES] + field * column[(AXES - 1) * PIECES];
#pragma unroll
        for (int axis = 0; axis < AXES; axis++)
            if (axis != LINE_AXIS) offset += at[axis] * column[(axis - (axis > LINE_AXIS)) * PIECES];
        return (Stored*)(a.fields + offset);
#else
        return (Stored*)(a.fields + line_offset(at) + field * FIELD_STRIDE + place * LINE_STRIDE);
#endif
    }

    INLINE Value load(const Arguments& a, uint32 k) const {
        const Stored* where = element(a, Outer::keeps(k) ? Outer::place(k) : 0);
        Stored stored = {};
        if (Outer::keeps(k)) stored = *where;
        if (REAL && (k == 0 || 2 * k == LENGTH)) stored.im = 0;
        return np::cast<Value>(stored);
    }

    INLINE void store(const Arguments& a, uint32 k, Value value) const {
        if (Outer::has_place(k)) *element(a, Outer::place(k)) = np::cast<Stored>(Outer::keeps(k) ? value : Value{});
    }
};

#define FOR_EACH(task, count) _Pragma("unroll 1") for (uint32 task = threadIdx.x; task < (count); task += BLOCK)
#define UNROLLED(r, count) _Pragma("unroll") for (int r = 0; r < (count); r++)

// A real line's modes k and N - k are needed together, so one task takes the butterflies j and -j.
constexpr int OUTER_TASKS = HALVED ? SPAN / 2 + 1 : SPAN;

// Multiplies by the twiddles of the butterfly -j, given those of j.
INLINE void twiddle_mirrored(Value (&values)[FIRST], const Value* powers) {
    UNROLLED(r, FIRST) values[r] = exchanged(values[r]);
    twiddle<FIRST, SPAN>(values, powers);
    UNROLLED(r, FIRST) values[r] = exchanged(values[r]);
}

INLINE void load_lines(const Arguments& a, Number block, const Value* twiddles, Value* shared) {
    FOR_EACH(number, ARRIVALS * LINES * OUTER_TASKS) {
        const Task<OUTER_TASKS> task(number, block);
        if (!task.used) continue;
        Value values[FIRST], mirrors[FIRST], *line = shared + task.field * FIELD + start_of(task.line);
        UNROLLED(r, FIRST) {
            const uint32 k = task.j + r * SPAN;
            if constexpr (HALVED) values[r] = task.load(a, k), mirrors[(FIRST - r) % FIRST] = task.load(a, N - k);
            else if constexpr (REAL) values[r] = task.load(a, 2 * k > N ? N - k : k), values[r].im *= 2 * k > N ? -1 : 1;
            else values[r] = task.load(a, k);
        }
        if constexpr (HALVED) {
            UNROLLED(r, FIRST) {
                Value &x = values[r], &y = mirrors[(FIRST - r) % FIRST], even = x + np::conjugate(y);
                Value odd = times_i(np::conjugate(twiddles[N + task.j + r * SPAN]) * (x - np::conjugate(y)));
                x = even + odd, y = arriving(np::conjugate(even - odd));
            }
            butterfly(mirrors);
            twiddle_mirrored(mirrors, twiddles + task.j);
            UNROLLED(r, FIRST) line[r * ROW + (SPAN - task.j) % SPAN * WIDTH] = mirrors[r];
        }
        UNROLLED(r, FIRST) values[r] = arriving(values[r]);
        butterfly(values);
        twiddle<FIRST, SPAN>(values, twiddles + task.j);
        UNROLLED(r, FIRST) line[r * ROW + task.j * WIDTH] = values[r];
    }
}

INLINE void store_lines(const Arguments& a, Number block, const Value* twiddles, const Value* shared) {
    FOR_EACH(number, DEPARTURES * LINES * OUTER_TASKS) {
        const Task<OUTER_TASKS> task(number, block);
        if (!task.used) continue;
        const Value* line = shared + task.field * FIELD + start_of(task.line);
        Value values[FIRST], mirrors[FIRST];
        UNROLLED(r, FIRST) values[r] = line[r * ROW + task.j * WIDTH];
        twiddle<FIRST, SPAN>(values, twiddles + task.j);
        butterfly(values);
        if constexpr (HALVED) {
            UNROLLED(r, FIRST) mirrors[r] = line[r * ROW + (SPAN - task.j) % SPAN * WIDTH];
            twiddle_mirrored(mirrors, twiddles + task.j);
            butterfly(mirrors);
        }
        UNROLLED(r, FIRST) {
            const uint32 k = task.j + r * SPAN;
            if constexpr (HALVED) {
                Value mirror = np::conjugate(mirrors[(FIRST - r) % FIRST]), even = (values[r] + mirror) * Real(0.5);
                Value odd = over_i(twiddles[N + k] * (values[r] - mirror)) * Real(0.5);
                task.store(a, k, even + odd);
                task.store(a, N - k, np::conjugate(even - odd));
            } else if (!REAL || 2 * k < N) {
                task.store(a, k, departing(values[r]));
            }
        }
    }
}

// The stages within rows, in which runs of SIZE points are left to transform. Neighbouring threads take neighbouring
// rows, which lie in different banks and share their twiddles.
template <bool ARRIVING, int SIZE, int RADIX, int... LATER>
INLINE void middle_stages(const Value* twiddles, Value* shared) {
    if constexpr (sizeof...(LATER) > 0) {
        constexpr int STEP = SIZE / RADIX, ROWS = (ARRIVING ? ARRIVALS : DEPARTURES) * FIRST * LINES / WIDTH;
        if constexpr (!ARRIVING) middle_stages<ARRIVING, STEP, LATER...>(twiddles, shared);
        FOR_EACH(task, ROWS * WIDTH * SPAN / RADIX) {
            const uint32 within = task / (ROWS * WIDTH), j = within % STEP;
            Value values[RADIX], *first = shared + task / WIDTH % ROWS * ROW + (within / STEP * SIZE + j) * WIDTH + task % WIDTH;
            UNROLLED(r, RADIX) values[r] = first[r * STEP * WIDTH];
            if constexpr (ARRIVING) butterfly(values);
            if constexpr (STEP > 1) twiddle<RADIX, STEP>(values, twiddles + N - SIZE + j);
            if constexpr (!ARRIVING) butterfly(values);
            UNROLLED(r, RADIX) first[r * STEP * WIDTH] = values[r];
        }
        __syncthreads();
        if constexpr (ARRIVING) middle_stages<ARRIVING, STEP, LATER...>(twiddles, shared);
    }
}

// Where in its row the last stage finds its butterfly of that number: the number's digits are reversed.
template <int SIZE, int RADIX, int... LATER>
INLINE uint32 reversed(uint32 number) {
    if constexpr (sizeof...(LATER) == 0) return 0;
    else return number % RADIX * (SIZE / RADIX) + reversed<SIZE / RADIX, LATER...>(number / RADIX);
}

INLINE void map_lines(const Arguments& a, Number block, Value* shared, Totals& totals) {
    constexpr int PARTS = HALVED ? 2 : 1, EACH = LAST * PARTS;
    FOR_EACH(number, LINES * N / LAST) {
        const Task<N / LAST> task(number, block);
        if (!task.used) continue;
        Value* first = shared + start_of(task.line) + task.j % FIRST * ROW + reversed<SPAN, LATER_RADICES>(task.j / FIRST) * WIDTH;
        Place at[EACH];
        bool used[EACH], kept[EACH];
        Flying flying[EACH][FIELDS];
        UNROLLED(e, EACH) {
            const uint32 k = (task.j + e / PARTS * (N / LAST)) * PARTS + e % PARTS;
            UNROLLED(axis, AXES) at[e][axis] = axis == LINE_AXIS ? Inner::place(k) : task.at[axis];
            used[e] = Inner::has_place(k), kept[e] = Inner::keeps(k);
        }
        UNROLLED(field, ARRIVALS) {
            Value values[LAST];
            UNROLLED(r, LAST) values[r] = first[field * FIELD + r * WIDTH];
            butterfly(values);
            UNROLLED(e, EACH) {
                const Value value = kept[e] ? arriving(values[e / PARTS]) : Value{};
#if REAL
                flying[e][field] = e % PARTS ? value.im : value.re;
#else
                flying[e][field] = value;
#endif
            }
        }
        map(a, at, used, flying, totals);
        UNROLLED(field, DEPARTURES) {
            Value values[LAST] = {};
            UNROLLED(e, EACH) {
#if REAL
                if (kept[e]) (e % PARTS ? values[e / PARTS].im : values[e / PARTS].re) = flying[e][field];
#else
                if (kept[e]) values[e] = departing(flying[e][field]);
#endif
            }
            butterfly(values);
            UNROLLED(r, LAST) first[field * FIELD + r * WIDTH] = values[r];
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, LEAST_BLOCKS) kernel(const Arguments a) {
    extern __shared__ Value shared[];
    constexpr Number BLOCKS = (ITEMS + LINES - 1) / LINES;
    const Value* twiddles = (const Value*)a.twiddles;  // of one stage after another, and from N on those of a real line
    Totals totals;
    Number block = blockIdx.x;
    do {
        if constexpr (GRID < BLOCKS) __syncthreads();
#if ARRIVALS
        load_lines(a, block, twiddles, shared);
        __syncthreads();
        middle_stages<true, SPAN, LATER_RADICES>(twiddles, shared);
#endif
        map_lines(a, block, shared, totals);
#if DEPARTURES
        __syncthreads();
        middle_stages<false, SPAN, LATER_RADICES>(twiddles, shared);
        store_lines(a, block, twiddles, shared);
#endif
    } while (GRID < BLOCKS && (block += GRID) < BLOCKS);
    totals.finish(a, (double*)shared);
}
