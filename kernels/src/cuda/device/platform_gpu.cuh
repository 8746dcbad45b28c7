// What the skeletons need of a GPU. platform_emu.cuh gives the same names on the host.
#define GO_INLINE __device__ __forceinline__
#define GO_UNROLL _Pragma("unroll")
// Without the 1, the assembler may spill registers to fit more blocks on a multiprocessor.
#define GO_KERNEL(name, count)                                   \
  extern "C" __global__ void __launch_bounds__(kBlockThreads, 1) \
      name(const __grid_constant__ Arguments<count> args)
// Also stands for the other instructions below, which are older.
#define GO_HAS_FP8_CONVERSION (__CUDA_ARCH__ >= 890)

namespace graphopt::ops {

GO_INLINE unsigned ThreadIndex() { return threadIdx.x; }
GO_INLINE unsigned BlockIndex() { return blockIdx.x; }
GO_INLINE void Barrier() { __syncthreads(); }
GO_INLINE unsigned ShuffleXor(unsigned value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

GO_INLINE char* SharedMemory() {
  extern __shared__ __align__(16) char shared[];
  return shared;
}

// `site` tells the emulator which load or store of the kernel this is.
template <typename T>
GO_INLINE T ReadGlobal(const T* from, int /*site*/) {
  return *from;
}
template <typename T>
GO_INLINE void WriteGlobal(T* to, const T& value, int /*site*/) {
  *to = value;
}
// For what another block of this launch wrote: the L1 cache may be out of date.
GO_INLINE unsigned ReadCoherent(const unsigned* from, int /*site*/) { return __ldcg(from); }
GO_INLINE void Fence() { __threadfence(); }
// Prints the message, and fails every later call of CUDA, as PyTorch's device asserts do.
GO_INLINE void Abort(const char* message) { __assertfail(message, "graphopt", 0, "check", 1); }
// Gives the old count, and wraps to 0 after `last`.
GO_INLINE unsigned CountArrival(unsigned* counter, unsigned last, int /*site*/) {
  return atomicInc(counter, last);
}

GO_INLINE unsigned HighProduct(unsigned a, unsigned b) { return __umulhi(a, b); }
GO_INLINE unsigned long long HighProduct(unsigned long long a, unsigned long long b) {
  return __umul64hi(a, b);
}
GO_INLINE int FloorLog2(unsigned value) { return 31 - __clz(value); }

GO_INLINE float FusedMultiplyAdd(float a, float b, float c) { return __fmaf_rn(a, b, c); }
// Within one unit in the last place, if the value and the result are normal.
GO_INLINE float RoughReciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

#if GO_HAS_FP8_CONVERSION
// Saturating. The instruction puts its first source in the high byte.
GO_INLINE unsigned short PackE4M3(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

GO_INLINE unsigned short PackE5M2(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// The compiler would take shifts apart into bytes.
GO_INLINE unsigned JoinHalves(unsigned short low, unsigned short high) {
  unsigned word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

GO_INLINE unsigned PackBF16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GO_INLINE unsigned PackF16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Of two pairs of bf16. Adding -0 changes no product, and sm_89 has no plain multiplication.
GO_INLINE unsigned MultiplyBF16(unsigned a, unsigned b) {
  unsigned pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000U));
  return pair;
}

// Gives a pair of f16.
GO_INLINE unsigned UnpackE4M3(unsigned short codes) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

GO_INLINE float WidenF16(unsigned short code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
}

// Both keep NaN, and put +0 above -0.
GO_INLINE float MaxOrNaN(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GO_INLINE float MinOrNaN(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace graphopt::ops
