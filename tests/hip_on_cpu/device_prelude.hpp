// What HIP predefines for device code, for g++.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

#define __HIPCC_RTC__ 1
#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define hipThreadIdx_x threadIdx.x
#define hipBlockIdx_x blockIdx.x
#define hipBlockDim_x blockDim.x

struct dim3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) double2 { double x, y; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char* hip_on_cpu_shared;
void __syncthreads();
void hip_on_cpu_fail(const char* why);
}

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline void __threadfence() {}
template <class T> T atomicAdd(T* sum, std::common_type_t<T> term) {
    T earlier = *sum;
    return *sum += term, earlier;
}
inline void sincospi(double x, double* sine, double* cosine) { *sine = sinl(M_PIl * x), *cosine = cosl(M_PIl * x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }

namespace hip_on_cpu {

template <class T>
__attribute__((no_sanitize_address, noinline)) T next_argument(const char* buffer, size_t size, size_t& offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    T value;
    // rocFFT's Bluestein kernels declare a scale that they are not given. If one used it, it would get NaN.
    if (offset > size && std::is_floating_point_v<T>) return memset((void*)&value, 0xFF, sizeof(T)), value;
    if (offset > size) hip_on_cpu_fail("a kernel was given too few arguments");
    memcpy((void*)&value, buffer + offset - sizeof(T), sizeof(T));
    return value;
}

// Braces fix the order in which the arguments are taken.
struct Call {
    template <class... Arguments>
    Call(void (*kernel)(Arguments...), Arguments... arguments) { kernel(arguments...); }
};

template <class... Arguments>
void enter(void (*kernel)(Arguments...), const char* buffer, size_t size) {
    size_t offset = 0;
    Call{kernel, next_argument<Arguments>(buffer, size, offset)...};
}

}  // namespace hip_on_cpu
template <class T> inline T __ldg(const T* address) { return *address; }
