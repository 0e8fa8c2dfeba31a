// What the generated loops over a tile use: the lines that a block takes, and the way to their elements in memory.
typedef Complex<Part> Value;
constexpr int LINES_PER_BLOCK = LINES;

struct Share { uint32 first, end; };

template <class T> struct alignas(2 * sizeof(T)) Pair { T first, second; };

template <int END>
struct Cursor {
    int64 at[AXES];
    char* address;

    INLINE Cursor(const Arguments& a, uint32 line) {
        locate<END>(a, line, at);
        address = address_of<END>(a, at);
    }

    // Strides within a tile are compiled in, or each element's address would take two registers.
    template <int AXIS>
    INLINE Cursor moved(int64 steps) const {
        constexpr int64 strides[2][AXES] = {{SOURCE_STRIDES}, {TARGET_STRIDES}}, stride = strides[END][AXIS];
        Cursor other = *this;
        other.at[AXIS] += steps, other.address += steps * stride;
        return other;
    }

    template <class T>
    INLINE T& element(const Arguments& a) const {
        constexpr int cut = END == SOURCE ? SOURCE_CUT : TARGET_CUT, rows = END == SOURCE ? SOURCE_ROWS : TARGET_ROWS;
        if constexpr (cut < 0) {
            return *(T*)address;
        } else {
            // The tile crosses several arrays. A table gives each position's offset, and its strides along the other axes.
            const int64* column = a.pieces[END] + at[cut];
            int64 offset = 0;
            // Plain loads might alias the stores, and each would wait for the one before.
#pragma unroll
            for (int axis = 0; axis < AXES; axis++) offset += (axis == cut ? 1 : at[axis]) * __ldg(column + axis * rows);
            return *(T*)(a.address[END] + offset);
        }
    }
};

// exp(-2 pi i exponent / PERIOD), for a period too long for a table. The angle is taken from the nearest half turn.
template <int64 PERIOD, class Index>
INLINE Complex<Scalar> root(Index exponent) {
    const bool opposite = exponent >= PERIOD / 4 && exponent < PERIOD - PERIOD / 4;
    const Index rest = opposite ? exponent - (Index(PERIOD) - exponent) : 2 * (exponent < PERIOD / 4 ? exponent : exponent - Index(PERIOD));
    Scalar sine, cosine, half_turns = Scalar(rest) * Scalar(1.0 / PERIOD);
    if constexpr (sizeof(Scalar) == 4) sincospif(half_turns, (float*)&sine, (float*)&cosine);
    else sincospi(half_turns, (double*)&sine, (double*)&cosine);
    return opposite ? Complex<Scalar>{-cosine, sine} : Complex<Scalar>{cosine, -sine};
}
