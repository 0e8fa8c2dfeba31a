// Transforms LINES lines per block by Stockham's method, with the load and store functions inlined.
// A thread holds whole butterflies in registers, and stages meet in shared memory. The last axis is the lines'.
constexpr int LINE = AXES - 1, N = POINTS, THREADS = BLOCK / LINES, LINES_PER_BLOCK = LINES;
#define FROM_REAL (REAL && !INVERSE)
#define TO_REAL (REAL && INVERSE)
// A real line of even length is transformed as a complex one of half that length.
#define HALVED (LENGTH == 2 * POINTS)
constexpr int SPECTRUM = LENGTH / 2 + 1;

constexpr bool INTERLEAVED = SOURCE_ACROSS && TARGET_ACROSS;
INLINE constexpr int spread(uint32 position) { return (position + (SKEW ? position / (SKEW + !SKEW) : 0)) * (INTERLEAVED ? LINES : 1); }

// The numbers of the lines that a block takes.
struct Share { uint32 first, end; };

// A thread's line, and its lane there. Neighbouring threads take neighbouring elements of that end's memory.
template <int END>
struct Cursor {
    int line, lane;
    bool used;
    int64 at[AXES], start;
    char* address;

    INLINE Cursor(const Arguments& a, Share lines) {
        constexpr bool across = END == SOURCE ? SOURCE_ACROSS : TARGET_ACROSS;
        line = across ? threadIdx.x % LINES : threadIdx.x / THREADS % LINES;
        lane = across ? threadIdx.x / LINES % THREADS : threadIdx.x % THREADS;
        used = lines.first + line < lines.end;
        locate<END>(a, lines.first + (used ? line : 0), at);
        start = SPLIT ? at[LINE] : 0, at[LINE] = 0;
        address = address_of<END>(a, at);
    }

    template <class T>
    INLINE T* element(const Arguments& a, int64 position) {
        at[LINE] = start + position * (END == SOURCE ? SOURCE_STEP : TARGET_STEP);
        if constexpr (END == SOURCE ? SOURCE_PIECES : TARGET_PIECES) {
            // The line crosses several arrays. A table gives each position's strides, then its offset.
            const int64* column = a.pieces[END] + at[LINE];
            int64 rows = END == SOURCE ? SOURCE_PIECES : TARGET_PIECES, found = column[LINE * rows];
#pragma unroll
            for (int axis = 0; axis < LINE; axis++) found += at[axis] * column[axis * rows];
            return (T*)(a.address[END] + found);
        } else {
            return (T*)(address + at[LINE] * (END == SOURCE ? SOURCE_STRIDE : TARGET_STRIDE));
        }
    }

    INLINE int slot(uint32 position) const { return (INTERLEAVED ? line : line * PITCH) + spread(position); }
};

template <class T> struct alignas(2 * sizeof(T)) Pair { T first, second; };

INLINE Value oriented(Value value) { return INVERSE ? exchanged(value) : value; }

// A spare thread reads another's line, but a C++ callback might count its calls. Asked before each load, this would
// make a thread wait for one element before it requests the next.
template <int END>
INLINE bool may_load(const Cursor<END>& cursor) { return !CPP_LOAD || cursor.used; }

// A truncated spectrum keeps HEAD modes from the start of the full one, and TAIL from its end.
INLINE bool is_dropped(int position) { return position >= HEAD && position < FULL - TAIL; }
INLINE int kept_position(int position) { return position < HEAD ? position : position - (FULL - KEPT); }

// Of a padded line, only the first CROPPED points are stored.
INLINE bool is_padding(int position) { return CROPPED && position >= CROPPED; }

INLINE auto load(const Arguments& a, Cursor<SOURCE>& cursor, int position) {
    constexpr bool pads = INVERSE && TRUNCATED;
    bool dropped = INVERSE ? pads && is_dropped(position) : is_padding(position);
    Stored stored = *cursor.element<const Stored>(a, dropped ? 0 : pads ? kept_position(position) : position);
    typedef decltype(on_load(stored, cursor.at, a.lower, a.load)) Loaded;
    if (CPP_LOAD && dropped) return Loaded{};
    Loaded value = on_load(stored, cursor.at, a.lower, a.load);
    return dropped ? Loaded{} : value;
}

template <class T>
INLINE void store(const Arguments& a, Cursor<TARGET>& cursor, int position, T value) {
    constexpr bool trims = !INVERSE && TRUNCATED;
    if ((INVERSE || FILTER) && is_padding(position)) return;
    if (trims && is_dropped(position)) {
        // The Nyquist mode of an even size has a place, which holds zero.
        if (HEAD + TAIL == KEPT || position != HEAD) return;
        value = {};
    }
    Result* where = cursor.element<Result>(a, trims && position > HEAD ? kept_position(position) : position);
#if FILTER
    *where = exchanged(value);
#else
    *where = on_store(value, cursor.at, a.lower, a.store);
#endif
}

INLINE Value first_input(const Arguments& a, Cursor<SOURCE>& cursor, const Value* shared, const Value* post_twiddles, int k) {
#if TO_REAL && HALVED
    Value x = shared[cursor.slot(k)], mirror = np::conjugate(shared[cursor.slot(N - k)]);
    return oriented(x + mirror + times_i(np::conjugate(post_twiddles[k]) * (x - mirror)));
#elif TO_REAL
    return oriented(k < SPECTRUM ? shared[cursor.slot(k)] : np::conjugate(shared[cursor.slot(N - k)]));
#elif SOURCE_PAIRED
    Pair<Stored> pair = *(const Pair<Stored>*)cursor.element<const Stored>(a, 2 * k);
    auto even = on_load(pair.first, cursor.at, a.lower, a.load);
    cursor.at[LINE]++;
    return {even, on_load(pair.second, cursor.at, a.lower, a.load)};
#elif HALVED
    auto even = load(a, cursor, 2 * k);
    return {even, load(a, cursor, 2 * k + 1)};
#else
    return oriented(np::cast<Value>(load(a, cursor, k)));
#endif
}

INLINE void last_output(const Arguments& a, Cursor<TARGET>& cursor, int k, Value value) {
    value = oriented(value);
#if TARGET_PAIRED
    Pair<Result>* where = (Pair<Result>*)cursor.element<Result>(a, 2 * k);
    Result even = on_store(value.re, cursor.at, a.lower, a.store);
    cursor.at[LINE]++;
    *where = {even, on_store(value.im, cursor.at, a.lower, a.store)};
#elif TO_REAL
    store(a, cursor, HALVED ? 2 * k : k, value.re);
    if (HALVED) store(a, cursor, 2 * k + 1, value.im);
#else
    if (!FROM_REAL || k < SPECTRUM) store(a, cursor, k, value);
#endif
}

// Runs `body(e, j)` for this thread's share of j < COUNT.
template <int COUNT, class Body>
INLINE void for_lane(int lane, Body body) {
#pragma unroll
    for (int e = 0; e * THREADS < COUNT; e++)
        if ((e + 1) * THREADS <= COUNT || lane + e * THREADS < COUNT) body(e, lane + e * THREADS);
}

// DONE is the product of the earlier radices. Each stage's twiddles follow those before it, and `post_twiddles` come last.
// A filter's way BACK takes the radices in reverse, so it begins in the registers where the store function has run.
template <bool BACK, int DONE, int RADIX, int... LATER>
INLINE void stages(const Arguments& a, Share lines, Value* shared) {
    constexpr bool first = DONE == 1, last = sizeof...(LATER) == 0, turning = FILTER && last && !BACK;
    constexpr bool from_shared = !first || TO_REAL, to_shared = !last || (FROM_REAL && HALVED) || (turning && !first);
    constexpr int COUNT = N / RADIX;
    constexpr bool regular = COUNT % (SKEW + !SKEW) == 0 || SKEW % COUNT == 0;  // slots are then a constant apart
    const Value *twiddles = (const Value*)a.twiddles + BACK * N + DONE - 1, *post_twiddles = (const Value*)a.twiddles + N - 1;
    Cursor<first || !last ? SOURCE : TARGET> cursor(a, lines);
    Value values[(COUNT + THREADS - 1) / THREADS][RADIX];
    for_lane<COUNT>(cursor.lane, [&](int e, int j) {
        if (first && !may_load(cursor)) {
#pragma unroll
            for (int r = 0; r < RADIX; r++) values[e][r] = {};
            return;
        }
#pragma unroll
        for (int r = 0; r < RADIX; r++)
            if constexpr (first) values[e][r] = first_input(a, cursor, shared, post_twiddles, j + r * COUNT);
            else values[e][r] = shared[regular ? cursor.slot(j) + spread(r * COUNT) : cursor.slot(j + r * COUNT)];
    });
    if (from_shared && to_shared) __syncthreads();
    for_lane<COUNT>(cursor.lane, [&](int e, int j) {
        if constexpr (!first) twiddle<RADIX, DONE>(values[e], twiddles + j % DONE);
        butterfly(values[e]);
        if constexpr (last && TWIDDLED) {
            uint32 repeat = uint32(Cursor<TARGET>(a, lines).start) / N;
#pragma unroll
            for (int r = 0; r < RADIX; r++) values[e][r] = values[e][r] * post_twiddles[repeat * (j + r * DONE)];
        }
#if FILTER
        if constexpr (turning) {
#pragma unroll
            for (int r = 0; r < RADIX; r++) {
                cursor.at[LINE] = j + r * DONE;
                values[e][r] = exchanged(on_store(values[e][r], cursor.at, a.lower, a.store));
            }
            butterfly(values[e]);
        }
#endif
    });
    for_lane<COUNT>(cursor.lane, [&](int e, int j) {
#pragma unroll
        for (int r = 0; r < RADIX; r++) {
            int base = turning ? j * RADIX : last ? j : j / DONE * DONE * RADIX + j % DONE, k = base + r * (turning ? 1 : DONE);
            if constexpr (to_shared) {
                shared[turning || BACK ? cursor.slot(k) : cursor.slot(base) + spread(r * DONE)] = values[e][r];
            } else if constexpr (first) {
                Cursor<TARGET> writer(a, lines);  // a lone stage has one thread per line, at both ends
                if (writer.used) last_output(a, writer, k, values[e][r]);
            } else {
                if (cursor.used) last_output(a, cursor, k, values[e][r]);
            }
        }
    });
    if (to_shared) __syncthreads();
    if constexpr (!last) stages<BACK, DONE * RADIX, LATER...>(a, lines, shared);
}

INLINE void transform(const Arguments& a, Share lines, Value* shared) {
#if TO_REAL
    Cursor<SOURCE> reader(a, lines);
    if (may_load(reader))
        for_lane<SPECTRUM>(reader.lane, [&](int, int k) {
            Value value = load(a, reader, k);
            if (k == 0 || 2 * k == LENGTH) value.im = 0;
            shared[reader.slot(k)] = value;
        });
    __syncthreads();
#endif
    stages<false, 1, RADICES>(a, lines, shared);
#if FILTER && STAGES > 1
    stages<true, BACK_RADICES>(a, lines, shared);
#endif
#if FROM_REAL && HALVED
    Cursor<TARGET> writer(a, lines);
    const Value* post_twiddles = (const Value*)a.twiddles + N - 1;
    if (writer.used)
        for_lane<N / 2 + 1>(writer.lane, [&](int, int k) {
            Value z = shared[writer.slot(k)], mirror = np::conjugate(shared[writer.slot(k ? N - k : 0)]);
            Value even = (z + mirror) * Real(0.5), odd = over_i(post_twiddles[k] * (z - mirror)) * Real(0.5);
            store(a, writer, k, even + odd);
            if (2 * k != N) store(a, writer, N - k, np::conjugate(even - odd));
        });
#endif
}
#undef FROM_REAL
#undef TO_REAL
#undef HALVED
