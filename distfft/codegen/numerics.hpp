// NumPy's element types, with the arithmetic that kernels use and the primitives that traced callbacks are written in.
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

// Every kernel begins with this. In a graph it then takes its place on the GPU while the one before is still ending.
INLINE void follow_earlier_kernel() {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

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
template <class R> INLINE Complex<R> times_i(Complex<R> a) { return {-a.im, a.re}; }
template <class R> INLINE Complex<R> over_i(Complex<R> a) { return {a.im, -a.re}; }

namespace np {
template <class T, class U> INLINE T cast(U a) {
    if constexpr (IS(T, 'c') && IS(U, 'c')) return {decltype(T::re)(a.re), decltype(T::re)(a.im)};
    else if constexpr (IS(T, 'c')) return {decltype(T::re)(a), 0};
    else if constexpr (IS(U, 'c')) return a.re != 0 || a.im != 0;
    else return T(a);
}
template <class T, class U> INLINE T view(U a) {
    union { U given; T wanted; } both = {a};
    return both.wanted;
}
template <class R> INLINE Complex<R> conjugate(Complex<R> a) { return {a.re, -a.im}; }
template <class T> INLINE T minimum(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a < b ? b : a; }

#ifdef __CUDACC_RTC__
INLINE void sincos(float angle, float& sine, float& cosine) { ::sincosf(angle, &sine, &cosine); }
INLINE void sincos(double angle, double& sine, double& cosine) { ::sincos(angle, &sine, &cosine); }
#else
template <class R> INLINE void sincos(R angle, R& sine, R& cosine) { sine = ::sin(angle), cosine = ::cos(angle); }
#endif

// CUDA's own rounds the largest double up to infinity.
template <class R> INLINE R hypot(R a, R b) {
    a = ::fabs(a), b = ::fabs(b);
    return b < a * R(0x1p-27) ? a : a < b * R(0x1p-27) ? b : ::hypot(a, b);
}

// A product that is never fused with a sum, so that a callback's comparisons and indices come out as NumPy's do.
#ifdef __CUDACC_RTC__
INLINE float product(float a, float b) { return __fmul_rn(a, b); }
INLINE double product(double a, double b) { return __dmul_rn(a, b); }
#else
template <class R> INLINE R product(R a, R b) {
#ifdef __clang__
#pragma clang fp contract(off)
#endif
    return a * b;
}
#endif
}  // namespace np

template <int AXES> struct alignas(16) Table {
    const char* address;
    int64 shape[AXES], strides[AXES];
    // Indices were checked on the host. The clamp keeps a last-bit difference in rounding from leaving the table.
    INLINE int64 offset(int axis, int64 index) const {
        return np::minimum(np::maximum(index < 0 ? index + shape[axis] : index, 0ll), shape[axis] - 1) * strides[axis];
    }
};
