// Arithmetic on both 16-bit floats. NVRTC comes with no headers that we may count on.

using Pair = unsigned;  // two 16-bit numbers

// kUnitStep is the number from which the last place counts ones: or-ing a small integer into it adds that integer.
struct Half {
  static constexpr int kMantissaBits = 10, kBias = 15, kUnitStep = 0x6400;
  unsigned short bits;
};
struct BFloat {
  static constexpr int kMantissaBits = 7, kBias = 127, kUnitStep = 0x4300;
  unsigned short bits;
};

__device__ constexpr Pair twice(unsigned bits) { return bits * 0x10001; }

template <class T>
__device__ constexpr unsigned power_of_two(int exponent) { return (T::kBias + exponent) << T::kMantissaBits; }

__device__ float widen(float value) { return value; }
__device__ float widen(BFloat value) { return __uint_as_float(unsigned(value.bits) << 16); }
__device__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <class T>
__device__ Pair pair(float low, float high) {
  Pair both;
#if __CUDA_ARCH__ >= 800
  if constexpr (T::kBias == Half::kBias) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
#else
  static_assert(T::kBias == Half::kBias, "Turing has no bfloat16");
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(both) : "f"(low), "f"(high));
#endif
  return both;
}

template <class T>
__device__ Pair fma(Pair a, Pair b, Pair c) {
  Pair result;
  if constexpr (T::kBias == Half::kBias) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sm_80 has no other arithmetic on bfloat16.
template <class T>
__device__ Pair subtract(Pair a, Pair b) { return fma<T>(b, twice(0x8000 | power_of_two<T>(0)), a); }
template <class T>
__device__ Pair multiply(Pair a, Pair b) { return fma<T>(a, b, twice(0x8000)); }

template <class T>
__device__ void mma(float (&c)[4], const Pair (&a)[4], const Pair (&b)[2]) {
#if __CUDA_ARCH__ < 800
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#else
#define MMA(type)                                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (T::kBias == Half::kBias) MMA("f16");
  else MMA("bf16");
#undef MMA
#endif
}
