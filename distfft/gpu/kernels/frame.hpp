// What all kernels share: their one argument, and the way from a thread's number to its place in the box.
enum { SOURCE, TARGET };

// One digit of a thread's number. Dividing by `radix` is a multiplication and a shift.
struct Digit { uint32 radix, multiplier, shift, step[2], unused; };

struct Arguments {
    LoadParameters load;
    StoreParameters store;
    char* address[2];  // as pointers, which tells the compiler that they are in global memory
    const int64* pieces[2];  // for an end that lies in several arrays
    char* twiddles;
    int64 count;
    int64 strides[2][AXES], extents[AXES];
    int64 lower[ARRAY_AXES];
    Digit digits[DIGITS];
};

template <int END>
INLINE void locate(const Arguments& a, uint32 number, int64 (&at)[AXES]) {
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) at[axis] = 0;
#pragma unroll
    for (int d = 0; d < DIGITS; d++) {
        uint32 rest = d + 1 < DIGITS ? (__umulhi(number, a.digits[d].multiplier) + number) >> a.digits[d].shift : 0;
        at[axis_of_digit(d)] += (number - rest * a.digits[d].radix) * a.digits[d].step[END];
        number = rest;
    }
}

template <int END>
INLINE char* address_of(const Arguments& a, const int64 (&at)[AXES]) {
    char* address = a.address[END];
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) address += at[axis] * a.strides[END][axis];
    return address;
}
