// What a callback's source finds predefined, and the calls that check its signature. numerics.hpp comes first.
#define CALLBACK_LINKAGE
#ifdef __CUDACC_RTC__
struct rocfft_fp16 {
    uint16 bits;
    rocfft_fp16() = default;
    INLINE rocfft_fp16(float value) : bits(np::to_half(value)) {}
    INLINE operator float() const { return np::from_half(bits); }
};
namespace std { using ::size_t; }
#else
typedef _Float16 rocfft_fp16;
#endif

template <class R>
struct alignas(2 * sizeof(R)) rocfft_complex {
    typedef R Part;
    R x, y;
    rocfft_complex() = default;
    template <class A, class B> INLINE rocfft_complex(A x, B y) : x(R(x)), y(R(y)) {}
    template <class V, class = decltype(V::y)> INLINE rocfft_complex(const V& other) : x(R(other.x)), y(R(other.y)) {}
    INLINE operator float2() const { float2 other; other.x = x, other.y = y; return other; }
    INLINE operator double2() const { double2 other; other.x = x, other.y = y; return other; }
    INLINE R real() const { return x; }
    INLINE R imag() const { return y; }
};
#define DISTFFT_Z rocfft_complex<R>
#define DISTFFT_OPERATOR(op, both_x, both_y, scalar_y) \
    template <class R> INLINE DISTFFT_Z operator op(DISTFFT_Z a, DISTFFT_Z b) { return {both_x, both_y}; } \
    template <class R> INLINE DISTFFT_Z operator op(DISTFFT_Z a, typename DISTFFT_Z::Part b) { return {a.x op b, scalar_y}; } \
    template <class R> INLINE DISTFFT_Z operator op(typename DISTFFT_Z::Part a, DISTFFT_Z b) { return DISTFFT_Z(a, 0) op b; } \
    template <class R, class B> INLINE DISTFFT_Z& operator op##=(DISTFFT_Z& a, B b) { return a = a op b; }
DISTFFT_OPERATOR(+, a.x + b.x, a.y + b.y, a.y)
DISTFFT_OPERATOR(-, a.x - b.x, a.y - b.y, a.y)
DISTFFT_OPERATOR(*, a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x, a.y * b)
DISTFFT_OPERATOR(/, (a.x * b.x + a.y * b.y) / (b.x * b.x + b.y * b.y), (a.y * b.x - a.x * b.y) / (b.x * b.x + b.y * b.y), a.y / b)
template <class R> INLINE DISTFFT_Z operator-(DISTFFT_Z a) { return {-a.x, -a.y}; }

namespace distfft_predefined {
typedef float2 hipComplex, hipFloatComplex, hipfftComplex, cuComplex, cuFloatComplex, cufftComplex;
typedef double2 hipDoubleComplex, hipfftDoubleComplex, cuDoubleComplex, cufftDoubleComplex;
typedef float hipfftReal, cufftReal;
typedef double hipfftDoubleReal, cufftDoubleReal;
typedef ::int8 int8_t; typedef ::int16 int16_t; typedef ::int32 int32_t; typedef ::int64 int64_t;
typedef ::uint8 uint8_t; typedef ::uint16 uint16_t; typedef ::uint32 uint32_t; typedef ::uint64 uint64_t;
struct callback_test_data { double scalar; };
template <class To, class From> INLINE To element_convert(From value) { return value; }
}

namespace distfft_calls {
template <class T> struct Size { static constexpr size_t bytes = sizeof(T); };
template <> struct Size<void> { static constexpr size_t bytes = 0; };
template <> struct Size<const void> { static constexpr size_t bytes = 0; };
template <class T> INLINE constexpr bool is_real() {
    if constexpr (__is_class(T)) return sizeof(T) == 2;
    else return T(0.5f) != T(0);
}
template <class Element, int ITEMSIZE, class Given, class Buffer> INLINE void check() {
    static_assert(sizeof(Given) == sizeof(Element) && is_real<Given>() == is_real<Element>() && (is_real<Given>() || __is_class(Given)),
                  "the callback's element type is not the plan's; write Tdata");
    static_assert(Size<Buffer>::bytes == 0 || Size<Buffer>::bytes == ITEMSIZE,
                  "the callback's buffer type does not have the size of the array's elements; write void* or Tdata*");
}
template <class To, class From> INLINE To rebuilt(From from) {
    if constexpr (is_real<From>()) return To(from);
    else { To to; to.x = from.x, to.y = from.y; return to; }
}

template <class Element, int ITEMSIZE, class Given, class Buffer, class Offset, class Data>
INLINE Element load(Given (*function)(Buffer*, Offset, Data*, void*), void* buffer, size_t offset, void* data) {
    check<Element, ITEMSIZE, Given, Buffer>();
    return rebuilt<Element>(function((Buffer*)buffer, Offset(offset), (Data*)data, nullptr));
}
template <class Element, int ITEMSIZE, class Given, class Buffer, class Offset, class Data>
INLINE void store(void (*function)(Buffer*, Offset, Given, Data*, void*), void* buffer, size_t offset, Element value, void* data) {
    check<Element, ITEMSIZE, Given, Buffer>();
    function((Buffer*)buffer, Offset(offset), rebuilt<Given>(value), (Data*)data, nullptr);
}

// A function template becomes the function for the plan's type, and anything else stays as it is.
template <class Element> struct Resolve {
    template <class F> static INLINE F of(F function) { return function; }
    static INLINE auto of(Element (*function)(Element*, size_t, void*, void*)) { return function; }
    static INLINE auto of(void (*function)(Element*, size_t, Element, void*, void*)) { return function; }
};

template <class Value, class Element> INLINE Value computed(Element element) {
    if constexpr (IS(Value, 'c')) return {decltype(Value::re)(element.x), decltype(Value::re)(element.y)};
    else return Value(element);
}
template <class Element, class Value> INLINE Element stored(Value value) {
    if constexpr (IS(Value, 'c')) return {value.re, value.im};
    else return Element(value);
}
}  // namespace distfft_calls
