// NumPy's ufuncs on single elements. Operands arrive converted to the types of NumPy's own loop. Nothing traps.
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

#define INLINE __device__ __forceinline__

template <class R> struct alignas(2 * sizeof(R)) Complex { R re, im; };
typedef Complex<float> complex64;
typedef Complex<double> complex128;

template <class T> struct Kind { static constexpr char code = T(0.5) == T(1) ? 'b' : T(0.5) != T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u'; };
template <class R> struct Kind<Complex<R>> { static constexpr char code = 'c'; };
#define IS(T, letter) (Kind<T>::code == letter)

// Stands for the element where a C++ callback does the loading or storing.
struct Nothing { INLINE void operator=(const Nothing&) {} };
typedef Nothing void8;

namespace np {
INLINE float from_half(uint16 bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    union { uint32 bits; float value; } normal = {uint32(exponent == 31 ? 255 : exponent + 112) << 23 | uint32(fraction) << 13};
    float size = exponent ? normal.value : float(fraction) * 0x1p-24f;
    return bits >> 15 ? -size : size;
}
INLINE uint16 to_half(float value) {
    union { float value; uint32 bits; } given = {value};
    uint32 size = given.bits & 0x7FFFFFFF, sign = given.bits >> 16 & 0x8000;
    if (size >= 0x47800000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (size < 0x38800000) return sign | uint32(rintf(fabsf(value) * 0x1p24f));  // subnormal
    return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}
INLINE complex64 from_half(uint32 bits) { return {from_half(uint16(bits)), from_half(uint16(bits >> 16))}; }
INLINE uint32 to_half(complex64 value) { return to_half(value.re) | uint32(to_half(value.im)) << 16; }
}

struct float16 {
    uint16 bits;
    INLINE operator float() const { return np::from_half(bits); }
};
template <> struct Kind<float16> { static constexpr char code = 'f'; };

template <class R> INLINE Complex<R> operator+(Complex<R> a, Complex<R> b) { return {a.re + b.re, a.im + b.im}; }
template <class R> INLINE Complex<R> operator-(Complex<R> a, Complex<R> b) { return {a.re - b.re, a.im - b.im}; }
template <class R> INLINE Complex<R> operator-(Complex<R> a) { return {-a.re, -a.im}; }
template <class R> INLINE Complex<R> operator*(Complex<R> a, R b) { return {a.re * b, a.im * b}; }
template <class R> INLINE Complex<R> operator/(Complex<R> a, R b) { return {a.re / b, a.im / b}; }
template <class R> INLINE Complex<R> operator*(Complex<R> a, Complex<R> b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
template <class R> INLINE Complex<R> operator/(Complex<R> a, Complex<R> b) {
    if (b.re == 0 && b.im == 0) return a / fabs(b.re);
    // Dividing through by the larger part avoids overflow.
    if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    R ratio = b.im / b.re;
    return Complex<R>{a.re + a.im * ratio, a.im - a.re * ratio} / (b.re + b.im * ratio);
}
template <class R> INLINE Complex<R> times_i(Complex<R> a) { return {-a.im, a.re}; }
template <class R> INLINE Complex<R> over_i(Complex<R> a) { return {a.im, -a.re}; }

namespace np {

#define ANY template <class T> INLINE
#define MIXED template <class T, class U> INLINE
#define COMPLEX template <class R> INLINE
#define Z Complex<R>
#define EXACT (!IS(T, 'f') && !IS(T, 'c'))
constexpr double LN2 = 0.69314718055994530942, LN10 = 2.30258509299404568402, PI = 3.14159265358979323846;

template <class T, class U> INLINE T cast(U a) {
    if constexpr (IS(T, 'c') && IS(U, 'c')) return {decltype(T::re)(a.re), decltype(T::re)(a.im)};
    else if constexpr (IS(T, 'c')) return {decltype(T::re)(a), 0};
    else if constexpr (IS(U, 'c')) return a.re != 0 || a.im != 0;
    else return T(a);
}
COMPLEX R real(Z a) { return a.re; }
COMPLEX R imag(Z a) { return a.im; }
ANY T where(bool condition, T a, T b) { return condition ? a : b; }

// Tests and comparisons. Complex numbers are ordered by their real part first.
ANY bool isnan(T a) { return a != a; }
ANY bool isfinite(T a) { return EXACT || a * 0 == 0; }
ANY bool isinf(T a) { return !isfinite(a) && !isnan(a); }
COMPLEX bool isnan(Z a) { return isnan(a.re) || isnan(a.im); }
COMPLEX bool isfinite(Z a) { return isfinite(a.re) && isfinite(a.im); }
COMPLEX bool isinf(Z a) { return isinf(a.re) || isinf(a.im); }
ANY bool signbit(T a) { return ::copysign(T(1), a) < 0; }
MIXED bool equal(T a, U b) { return (Kind<T>::code == Kind<U>::code || (a < 0) == (b < 0)) && a == b; }
MIXED bool less(T a, U b) { return Kind<T>::code != Kind<U>::code && (a < 0) != (b < 0) ? a < 0 : a < b; }
COMPLEX bool equal(Z a, Z b) { return a.re == b.re && a.im == b.im; }
COMPLEX bool less(Z a, Z b) { return !isnan(a) && !isnan(b) && (a.re < b.re || (a.re == b.re && a.im < b.im)); }
MIXED bool not_equal(T a, U b) { return !equal(a, b); }
MIXED bool greater(T a, U b) { return less(b, a); }
MIXED bool less_equal(T a, U b) { return less(a, b) || equal(a, b); }
MIXED bool greater_equal(T a, U b) { return less_equal(b, a); }
ANY T minimum(T a, T b) { return isnan(a) || less_equal(a, b) ? a : b; }
ANY T maximum(T a, T b) { return isnan(a) || less_equal(b, a) ? a : b; }
ANY T fmin(T a, T b) { return isnan(b) || less_equal(a, b) ? a : b; }
ANY T fmax(T a, T b) { return isnan(b) || less_equal(b, a) ? a : b; }
ANY bool logical_not(T a) { return !cast<bool>(a); }
MIXED bool logical_and(T a, U b) { return cast<bool>(a) && cast<bool>(b); }
MIXED bool logical_or(T a, U b) { return cast<bool>(a) || cast<bool>(b); }
MIXED bool logical_xor(T a, U b) { return cast<bool>(a) != cast<bool>(b); }

// Arithmetic. Integers wrap, which C++ promises only for unsigned ones.
#define WRAPPING(name, op) ANY T name(T a, T b) { if constexpr (EXACT) return T(uint64(a) op uint64(b)); else return a op b; }
WRAPPING(add, +) WRAPPING(subtract, -) WRAPPING(multiply, *)
ANY T divide(T a, T b) { return a / b; }
ANY T positive(T a) { return a; }
ANY T negative(T a) { if constexpr (EXACT) return subtract(T(0), a); else return -a; }
ANY T square(T a) { return multiply(a, a); }
ANY T reciprocal(T a) { if constexpr (EXACT) return a ? T(1 / a) : T(1ull << 63); else return cast<T>(1) / a; }
ANY T conjugate(T a) { return a; }
COMPLEX Z conjugate(Z a) { return {a.re, -a.im}; }
ANY T absolute(T a) { if constexpr (EXACT) return a < 0 ? negative(a) : a; else return ::fabs(a); }
COMPLEX R absolute(Z a) { return ::hypot(a.re, a.im); }
ANY T sign(T a) { return isnan(a) ? a : T((a > 0) - (a < 0)); }
COMPLEX Z sign(Z a) { return cast<bool>(a) ? a / absolute(a) : a; }

ANY T fmod(T a, T b) {
    if constexpr (EXACT) return b == 0 || (IS(T, 'i') && b == T(-1)) ? T(0) : T(a % b);
    else return ::fmod(a, b);
}
ANY T remainder(T a, T b) {
    T rest = fmod(a, b);
    if constexpr (!EXACT) if (rest == 0) return ::copysign(rest, b);
    return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
ANY T floor_divide(T a, T b) {
    T rest = fmod(a, b), borrow = rest != 0 && (rest < 0) != (b < 0);
    if constexpr (EXACT) return b == 0 ? T(0) : IS(T, 'i') && b == T(-1) ? negative(a) : T(a / b - borrow);
    else {
        T quotient = ::rint((a - rest) / b - borrow);
        return b == 0 ? a / b : quotient == 0 ? ::copysign(quotient, a / b) : quotient;
    }
}
ANY T gcd(T a, T b) {
    while (b != 0) { T rest = fmod(a, b); a = b, b = rest; }
    return absolute(a);
}
ANY T lcm(T a, T b) { return absolute(multiply(floor_divide(a, gcd(a, b)), b)); }
ANY T bitwise_and(T a, T b) { return a & b; }
ANY T bitwise_or(T a, T b) { return a | b; }
ANY T bitwise_xor(T a, T b) { return a ^ b; }
ANY T invert(T a) { if constexpr (IS(T, 'b')) return !a; else return ~a; }
ANY T left_shift(T a, T count) { return uint64(count) < 8 * sizeof(T) ? T(uint64(a) << count) : T(0); }
ANY T right_shift(T a, T count) { return uint64(count) < 8 * sizeof(T) ? T(a >> count) : T(-(a < 0)); }

// Real functions.
#define UNARY(name, standard) ANY T name(T a) { if constexpr (EXACT) return a; else return ::standard(a); }
#define SAME(name) UNARY(name, name)
SAME(fabs) SAME(sqrt) SAME(cbrt) SAME(exp) SAME(exp2) SAME(expm1) SAME(log) SAME(log2) SAME(log10) SAME(log1p)
SAME(sin) SAME(cos) SAME(tan) SAME(sinh) SAME(cosh) SAME(tanh) SAME(floor) SAME(ceil) SAME(trunc) SAME(rint)
UNARY(arcsin, asin) UNARY(arccos, acos) UNARY(arctan, atan) UNARY(arcsinh, asinh) UNARY(arccosh, acosh) UNARY(arctanh, atanh)
ANY T arctan2(T a, T b) { return ::atan2(a, b); }
ANY T hypot(T a, T b) { return ::hypot(a, b); }
ANY T copysign(T a, T b) { return ::copysign(a, b); }
ANY T nextafter(T a, T b) { return ::nextafter(a, b); }
ANY T spacing(T a) { return ::nextafter(a, ::ldexp(T(a < 0 ? -1 : 1), 9999)) - a; }
MIXED T ldexp(T a, U exponent) { return ::ldexp(a, int(maximum(minimum(exponent, U(9999)), U(-9999)))); }
ANY T radians(T a) { return a * T(PI / 180); }
ANY T degrees(T a) { return a * T(180 / PI); }
ANY T deg2rad(T a) { return radians(a); }
ANY T rad2deg(T a) { return degrees(a); }
ANY T logaddexp(T a, T b) { return a == b ? a + T(LN2) : maximum(a, b) + log1p(exp(-fabs(a - b))); }
ANY T logaddexp2(T a, T b) { return a == b ? a + 1 : maximum(a, b) + log1p(exp2(-fabs(a - b))) * T(1 / LN2); }

// Complex functions. The inverse ones follow Kahan, "Branch cuts for complex elementary functions" (1987).
COMPLEX Z rint(Z a) { return {rint(a.re), rint(a.im)}; }
COMPLEX Z sqrt(Z a) {
    R large = sqrt(fabs(a.re) / 2 + absolute(a) / 2), small = large == 0 ? large : fabs(a.im) / (2 * large);
    return a.re >= 0 ? Z{large, copysign(small, a.im)} : Z{small, copysign(large, a.im)};
}
COMPLEX Z exp(Z a) { return {exp(a.re) * cos(a.im), a.im == 0 ? a.im : exp(a.re) * sin(a.im)}; }
COMPLEX Z exp2(Z a) { return exp(a * R(LN2)); }
COMPLEX Z expm1(Z a) { return {expm1(a.re) * cos(a.im) - 2 * square(sin(a.im / 2)), exp(a.re) * sin(a.im)}; }
COMPLEX Z log(Z a) {
    R size = absolute(a), large = fmax(fabs(a.re), fabs(a.im)), small = fmin(fabs(a.re), fabs(a.im));
    bool near_one = size > R(0.7) && size < R(1.4);
    return {near_one ? log1p((large - 1) * (large + 1) + small * small) / 2 : log(size), arctan2(a.im, a.re)};
}
COMPLEX Z log2(Z a) { return log(a) * R(1 / LN2); }
COMPLEX Z log10(Z a) { return log(a) * R(1 / LN10); }
COMPLEX Z log1p(Z a) { return {log(hypot(a.re + 1, a.im)), arctan2(a.im, a.re + 1)}; }
COMPLEX Z sinh(Z a) { return {sinh(a.re) * cos(a.im), a.im == 0 ? a.im : cosh(a.re) * sin(a.im)}; }
COMPLEX Z cosh(Z a) { return {cosh(a.re) * cos(a.im), a.im == 0 ? a.im : sinh(a.re) * sin(a.im)}; }
COMPLEX Z tanh(Z a) {
    R s = sinh(a.re), c = cos(a.im);
    if (fabs(a.re) > 22) return {copysign(R(1), a.re), 4 * sin(a.im) * c * exp(-2 * fabs(a.re))};
    return Z{s * cosh(a.re), sin(a.im) * c} / (s * s + c * c);
}
COMPLEX Z arcsin(Z a) {
    Z below = sqrt(Z{1 - a.re, -a.im}), above = sqrt(Z{1 + a.re, a.im});
    return {arctan2(a.re, (below * above).re), arcsinh((conjugate(below) * above).im)};
}
COMPLEX Z arccos(Z a) {
    Z below = sqrt(Z{1 - a.re, -a.im}), above = sqrt(Z{1 + a.re, a.im});
    return {2 * arctan2(below.re, above.re), arcsinh((conjugate(above) * below).im)};
}
COMPLEX Z arccosh(Z a) {
    Z below = sqrt(Z{a.re - 1, a.im}), above = sqrt(Z{a.re + 1, a.im});
    return {arcsinh((conjugate(below) * above).re), 2 * arctan2(below.im, above.re)};
}
COMPLEX Z arctanh(Z a) {
    R x = fabs(a.re), y = a.im;
    return {copysign(log1p(4 * x / (square(1 - x) + y * y)) / 4, a.re), arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
}
COMPLEX Z sin(Z a) { return over_i(sinh(times_i(a))); }
COMPLEX Z cos(Z a) { return cosh(times_i(a)); }
COMPLEX Z tan(Z a) { return over_i(tanh(times_i(a))); }
COMPLEX Z arcsinh(Z a) { return over_i(arcsin(times_i(a))); }
COMPLEX Z arctan(Z a) { return over_i(arctanh(times_i(a))); }

// Exponents are parameters, so the common ones are told apart at run time.
ANY T by_squaring(T base, uint64 exponent) {
    T result = cast<T>(1);
    for (; exponent; exponent >>= 1, base = square(base))
        if (exponent & 1) result = multiply(result, base);
    return result;
}
ANY T power(T base, T exponent) {
    if (exponent == 2) return square(base);
    if constexpr (EXACT) return exponent >= 0 || absolute(base) == 1 ? by_squaring(base, uint64(absolute(exponent))) : T(0);
    else return exponent == T(0.5) ? sqrt(base) : ::pow(base, exponent);
}
COMPLEX Z power(Z base, Z exponent) {
    if (!cast<bool>(base) && exponent.re > 0) return {0, 0};
    R count = fabs(exponent.re);
    if (exponent.im != 0 || count > 100 || count != floor(count))
        return cast<Z>(exp(cast<complex128>(exponent) * log(cast<complex128>(base))));
    return exponent.re < 0 ? reciprocal(by_squaring(base, uint64(count))) : by_squaring(base, uint64(count));
}
ANY T float_power(T base, T exponent) { return power(base, exponent); }

}  // namespace np
#undef Z
#undef COMPLEX

template <int AXES> struct alignas(16) Table {
    const char* address;
    int64 shape[AXES], strides[AXES];
    // Indices were checked on the host. The clamp keeps a last-bit difference in rounding from leaving the table.
    INLINE int64 offset(int axis, int64 index) const {
        return np::minimum(np::maximum(index < 0 ? index + shape[axis] : index, 0ll), shape[axis] - 1) * strides[axis];
    }
};
