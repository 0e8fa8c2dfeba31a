// Transforms LINES lines of each arriving field, runs a map on them, and transforms the departing fields back.
//
// The lines stay in shared memory. They come in by decimation in frequency and leave by decimation in time, both in
// place, so nothing is reordered. Each stage is a loop over the butterflies of all fields, which suits any number of
// those. The FIRST radix stands next to global memory, and the LAST shares its registers with the map.
constexpr int N = POINTS, SPAN = N / FIRST, FIELDS = ARRIVALS > DEPARTURES ? ARRIVALS : DEPARTURES;
// A real line of even length is transformed as a complex one of half that length.
constexpr bool HALVED = LENGTH == 2 * N;
constexpr int PARTS = HALVED ? 2 : 1;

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

// A line is FIRST rows of SPAN points. Gaps, or else the swizzle, put neighbouring rows in different banks.
// Lines that lie across memory are interleaved. The constant `ahead` adds to the point.
INLINE uint32 slot(uint32 field, uint32 line, uint32 row, uint32 point, int ahead = 0) {
    const uint32 within = row * ROW_PITCH + ((point + (ahead & SWIZZLE)) ^ (row & SWIZZLE)), rest = ahead & ~SWIZZLE;
    return ACROSS ? (field * LINE_PITCH + within) * LINES + line + rest * LINES : (field * LINES + line) * LINE_PITCH + within + rest;
}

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

// The tasks of j = 0 come after all others, or every run of those would straddle the banks.
template <int COUNT>
INLINE Task<OUTER_TASKS> outer_task(uint32 number, Number block) {
    constexpr uint32 RUN = OUTER_TASKS - 1, OTHERS = COUNT * LINES * RUN;
    if constexpr (HALVED && !ACROSS && RUN > 0) number = number < OTHERS ? number + number / RUN + 1 : (number - OTHERS) * OUTER_TASKS;
    return {number, block};
}

// The twiddle that parts a real line's mode j + r * SPAN from its mirror image. A product costs less than a load.
INLINE Value parting(Value of_j, int r) {
    constexpr Value turns[] = {HALF_TURNS};
    const bool is_past_quarter = FIRST % 2 == 0 && 2 * r >= FIRST;
    if (is_past_quarter) r -= FIRST / 2;
    const Value twiddle = r ? of_j * turns[r] : of_j;
    return is_past_quarter ? over_i(twiddle) : twiddle;
}

// Multiplies by the twiddles of the butterfly -j, given those of j.
INLINE void twiddle_mirrored(Value (&values)[FIRST], const Value* powers) {
    UNROLLED(r, FIRST) values[r] = exchanged(values[r]);
    twiddle<FIRST, SPAN>(values, powers);
    UNROLLED(r, FIRST) values[r] = exchanged(values[r]);
}

INLINE void load_lines(const Arguments& a, Number block, const Value* twiddles, Value* shared) {
    FOR_EACH(number, ARRIVALS * LINES * OUTER_TASKS) {
        const auto task = outer_task<ARRIVALS>(number, block);
        if (!task.used) continue;
        Value values[FIRST], mirrors[FIRST];
        UNROLLED(r, FIRST) {
            const uint32 k = task.j + r * SPAN;
            if constexpr (HALVED) values[r] = task.load(a, k), mirrors[(FIRST - r) % FIRST] = task.load(a, N - k);
            else if constexpr (REAL) values[r] = task.load(a, 2 * k > N ? N - k : k), values[r].im *= 2 * k > N ? -1 : 1;
            else values[r] = task.load(a, k);
        }
        if constexpr (HALVED) {
            UNROLLED(r, FIRST) {
                Value &x = values[r], &y = mirrors[(FIRST - r) % FIRST], even = x + np::conjugate(y);
                Value odd = times_i(np::conjugate(parting(twiddles[N + task.j], r)) * (x - np::conjugate(y)));
                x = even + odd, y = arriving(np::conjugate(even - odd));
            }
            butterfly(mirrors);
            twiddle_mirrored(mirrors, twiddles + task.j);
            UNROLLED(r, FIRST) shared[slot(task.field, task.line, r, (SPAN - task.j) % SPAN)] = mirrors[r];
        }
        UNROLLED(r, FIRST) values[r] = arriving(values[r]);
        butterfly(values);
        twiddle<FIRST, SPAN>(values, twiddles + task.j);
        UNROLLED(r, FIRST) shared[slot(task.field, task.line, r, task.j)] = values[r];
    }
}

INLINE void store_lines(const Arguments& a, Number block, const Value* twiddles, const Value* shared) {
    FOR_EACH(number, DEPARTURES * LINES * OUTER_TASKS) {
        const auto task = outer_task<DEPARTURES>(number, block);
        if (!task.used) continue;
        Value values[FIRST], mirrors[FIRST];
        UNROLLED(r, FIRST) values[r] = shared[slot(task.field, task.line, r, task.j)];
        twiddle<FIRST, SPAN>(values, twiddles + task.j);
        butterfly(values);
        if constexpr (HALVED) {
            UNROLLED(r, FIRST) mirrors[r] = shared[slot(task.field, task.line, r, (SPAN - task.j) % SPAN)];
            twiddle_mirrored(mirrors, twiddles + task.j);
            butterfly(mirrors);
            UNROLLED(r, FIRST) {
                Value &x = values[r], &y = mirrors[(FIRST - r) % FIRST], even = (x + np::conjugate(y)) * Real(0.5);
                Value odd = over_i(parting(twiddles[N + task.j] * Real(0.5), r) * (x - np::conjugate(y)));
                x = even + odd, y = np::conjugate(even - odd);
            }
        }
        UNROLLED(r, FIRST) {
            const uint32 k = task.j + r * SPAN;
            if (!REAL || HALVED || 2 * k < N) task.store(a, k, departing(values[r]));
            if constexpr (HALVED) task.store(a, N - k, mirrors[(FIRST - r) % FIRST]);
        }
    }
}

// The stages within rows, in which runs of SIZE points are left to transform. Neighbouring threads take neighbouring
// rows, which lie in different banks and share their twiddles.
template <bool ARRIVING, int SIZE, int RADIX, int... LATER>
INLINE void middle_stages(const Value* twiddles, Value* shared) {
    if constexpr (sizeof...(LATER) > 0) {
        constexpr int STEP = SIZE / RADIX, COUNT = ARRIVING ? ARRIVALS : DEPARTURES;
        if constexpr (!ARRIVING) middle_stages<ARRIVING, STEP, LATER...>(twiddles, shared);
        FOR_EACH(task, COUNT * LINES * N / RADIX) {
            const uint32 line = ACROSS ? task % LINES : task / FIRST % LINES, row = ACROSS ? task / LINES % FIRST : task % FIRST;
            const uint32 field = task / (LINES * FIRST) % COUNT, within = task / (LINES * FIRST * COUNT), j = within % STEP;
            const uint32 first = within / STEP * SIZE + j;
            Value values[RADIX];
            UNROLLED(r, RADIX) values[r] = shared[slot(field, line, row, first, r * STEP)];
            if constexpr (ARRIVING) butterfly(values);
            if constexpr (sizeof...(LATER) > 1) twiddle<RADIX, STEP>(values, twiddles + N - SIZE + j);
            if constexpr (!ARRIVING) butterfly(values);
            UNROLLED(r, RADIX) shared[slot(field, line, row, first, r * STEP)] = values[r];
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

// Few blocks share a multiprocessor and the map takes few elements at a time, so its loads set out early.
INLINE void prefetch_lines(const Arguments& a, Number block) {
    FOR_EACH(number, LINES * N) {
        const Task<N> task(number, block);
        Place at[1];
        UNROLLED(axis, AXES) at[0][axis] = axis == LINE_AXIS ? Inner::place(task.j * PARTS) : task.at[axis];
        const bool used[] = {task.used && !IS_PADDING(task.at) && Inner::keeps(task.j * PARTS)};
        prefetch_loads(a, at, used);
    }
}

INLINE void map_lines(const Arguments& a, Number block, const Value* twiddles, Value* shared, Totals& totals) {
    constexpr int EACH = LAST * PARTS;
    FOR_EACH(number, LINES * N / LAST) {
        const Task<N / LAST> task(number, block);
        if (!task.used || IS_PADDING(task.at)) continue;
        const uint32 row = task.j % FIRST, first = reversed<SPAN, LATER_RADICES>(task.j / FIRST);
        // The twiddles of the middle stage before this one are applied here, where all fields share them.
        Value powers[LAST];
        UNROLLED(r, LAST) powers[r] = twiddles[N - BEFORE_LAST * LAST + task.j / (N / LAST / BEFORE_LAST) * LAST + r];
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
            UNROLLED(r, LAST) values[r] = shared[slot(field, task.line, row, first, r)];
            UNROLLED(r, LAST) if (r && BEFORE_LAST > 1) values[r] = values[r] * powers[r];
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
            UNROLLED(r, LAST) if (r && BEFORE_LAST > 1) values[r] = values[r] * powers[r];
            UNROLLED(r, LAST) shared[slot(field, task.line, row, first, r)] = values[r];
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, LEAST_BLOCKS) kernel(const Arguments a) {
    follow_earlier_kernel();
    extern __shared__ Value shared[];
    constexpr Number BLOCKS = (ITEMS + LINES - 1) / LINES;
    const Value* twiddles = (const Value*)a.twiddles;  // of one stage after another, and from N on those of a real line
    Totals totals;
    Number block = blockIdx.x;
    do {
        if constexpr (GRID < BLOCKS) __syncthreads();
#if ARRIVALS
        load_lines(a, block, twiddles, shared);
#endif
        if constexpr (DEPARTURES > 0) prefetch_lines(a, block);
#if ARRIVALS
        __syncthreads();
        middle_stages<true, SPAN, LATER_RADICES>(twiddles, shared);
#endif
        map_lines(a, block, twiddles, shared, totals);
#if DEPARTURES
        __syncthreads();
        middle_stages<false, SPAN, LATER_RADICES>(twiddles, shared);
        store_lines(a, block, twiddles, shared);
#endif
    } while (GRID < BLOCKS && (block += GRID) < BLOCKS);
    totals.finish(a, (double*)shared);
}
