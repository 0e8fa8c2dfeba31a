// For the stages of a transform on complex numbers of the type Value.
constexpr int TWIDDLE_RUN = 4;

// An inverse transform is a forward one with the parts exchanged on the way in and out.
INLINE Value exchanged(Value value) { return {value.im, value.re}; }

// Only a few powers of a twiddle are read; each of the others is one product of two of those.
template <int RADIX, int DONE>
INLINE void twiddle(Value (&values)[RADIX], const Value* powers) {
#pragma unroll
    for (int r = 1; r < RADIX; r++) {
        int low = r % TWIDDLE_RUN, high = r - low;
        Value power = powers[((low ? low : high) - 1) * DONE];
        values[r] = values[r] * (low && high ? power * powers[(high - 1) * DONE] : power);
    }
}
