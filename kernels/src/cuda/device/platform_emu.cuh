// The names of platform_gpu.cuh, for the host compiler. emu_host.h comes before this.
#define GO_INLINE inline
#define GO_UNROLL
#define GO_KERNEL(name, count) \
  extern "C" __attribute__((visibility("default"))) void name(const Arguments<count>& args)
#define GO_HAS_FP8_CONVERSION 1

// <math.h> would take longer to compile than most kernels.
#define GO_DECLARE(name)           \
  extern "C" float name##f(float); \
  extern "C" double name(double)
GO_DECLARE(fabs);
GO_DECLARE(floor);
GO_DECLARE(ceil);
GO_DECLARE(rint);
GO_DECLARE(trunc);
GO_DECLARE(sqrt);
GO_DECLARE(exp);
GO_DECLARE(exp2);
GO_DECLARE(expm1);
GO_DECLARE(log);
GO_DECLARE(log2);
GO_DECLARE(log1p);
GO_DECLARE(sin);
GO_DECLARE(cos);
GO_DECLARE(tanh);
GO_DECLARE(erf);
GO_DECLARE(tan);
GO_DECLARE(asin);
GO_DECLARE(acos);
GO_DECLARE(atan);
GO_DECLARE(sinh);
GO_DECLARE(cosh);
GO_DECLARE(asinh);
GO_DECLARE(acosh);
GO_DECLARE(atanh);
GO_DECLARE(log10);
GO_DECLARE(erfc);
GO_DECLARE(lgamma);
#define GO_DECLARE_BINARY(name)           \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double)
GO_DECLARE_BINARY(pow);
GO_DECLARE_BINARY(atan2);
GO_DECLARE_BINARY(fmod);
#define memcpy __builtin_memcpy

extern "C" {
__attribute__((visibility("default"))) graphopt::EmuHost* graphopt_emu_host;
}

namespace graphopt::ops {

inline unsigned ThreadIndex() { return graphopt_emu_host->thread; }
inline unsigned BlockIndex() { return graphopt_emu_host->block; }
inline char* SharedMemory() { return graphopt_emu_host->shared; }
inline void Barrier() { graphopt_emu_host->barrier(graphopt_emu_host); }
inline unsigned ShuffleXor(unsigned value, int mask) {
  return graphopt_emu_host->shuffle_xor(graphopt_emu_host, value, mask);
}

template <typename T>
T ReadGlobal(const T* from, int site) {
  return graphopt_emu_host->touch(graphopt_emu_host, from, sizeof(T), alignof(T), site, false)
             ? *from
             : T{};
}

template <typename T>
void WriteGlobal(T* to, const T& value, int site) {
  if (graphopt_emu_host->touch(graphopt_emu_host, to, sizeof(T), alignof(T), site, true))
    *to = value;
}

inline unsigned ReadCoherent(const unsigned* from, int site) { return ReadGlobal(from, site); }
inline void Fence() {}
inline void Abort(const char* message) { graphopt_emu_host->abort(graphopt_emu_host, message); }

inline unsigned CountArrival(unsigned* counter, unsigned last, int site) {
  const unsigned old = ReadGlobal(counter, site);
  WriteGlobal(counter, old >= last ? 0 : old + 1, site);
  return old;
}

inline unsigned HighProduct(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}
inline unsigned long long HighProduct(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int FloorLog2(unsigned value) { return 31 - __builtin_clz(value); }

inline float FusedMultiplyAdd(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
// It flushes subnormals to zero, as the instruction does.
inline float RoughReciprocal(float value) {
  const auto flushed = [](float x) { return fabsf(x) < 0x1p-126F ? x * 0 : x; };
  return flushed(1 / flushed(value));
}

// cvt.rn.satfinite by its definition, sharing nothing with the casts of scalar_ops.h.
inline unsigned SaturatingCode(float value, int fraction_bits, int bias, float largest) {
  if (value != value) return 0x7F;
  const float magnitude = fabsf(value) < largest ? fabsf(value) : largest;
  const int least = 1 - bias;
  const int exponent =
      magnitude == 0 || __builtin_ilogbf(magnitude) < least ? least : __builtin_ilogbf(magnitude);
  const auto units =
      static_cast<unsigned>(rintf(__builtin_ldexpf(magnitude, fraction_bits - exponent)));
  return (__builtin_signbit(value) ? 0x80 : 0) | (((exponent - least) << fraction_bits) + units);
}

inline unsigned short PackE4M3(float low, float high) {
  return SaturatingCode(low, 3, 7, 448) | SaturatingCode(high, 3, 7, 448) << 8;
}
inline unsigned short PackE5M2(float low, float high) {
  return SaturatingCode(low, 2, 15, 57344) | SaturatingCode(high, 2, 15, 57344) << 8;
}
inline unsigned JoinHalves(unsigned low, unsigned high) { return low | high << 16; }

// The same for the other conversions. Those to 16 bits overflow to infinity.
inline unsigned HalfCode(float value, int fraction_bits, int bias) {
  if (value != value) return 0x7FFF;
  const unsigned infinity = (2 * bias + 1) << fraction_bits;
  const float magnitude = fabsf(value);
  const int least = 1 - bias;
  const int exponent =
      magnitude == 0 || __builtin_ilogbf(magnitude) < least ? least : __builtin_ilogbf(magnitude);
  const unsigned code =
      exponent > bias
          ? infinity
          : ((exponent - least) << fraction_bits) +
                static_cast<unsigned>(rintf(__builtin_ldexpf(magnitude, fraction_bits - exponent)));
  return (__builtin_signbit(value) ? 0x8000 : 0) | code;
}

inline unsigned PackBF16(float low, float high) {
  return HalfCode(low, 7, 127) | HalfCode(high, 7, 127) << 16;
}
inline unsigned PackF16(float low, float high) {
  return HalfCode(low, 10, 15) | HalfCode(high, 10, 15) << 16;
}

inline float MagnitudeOf(unsigned code, int fraction_bits, int bias) {
  const int exponent = code >> fraction_bits;
  const unsigned units = code - (exponent > 0 ? (exponent - 1) << fraction_bits : 0);
  return __builtin_ldexpf(units, (exponent > 0 ? exponent : 1) - bias - fraction_bits);
}

// The product is exact in a double. It is exact in a float too, unless it overflows or is less than
// half of the least bf16.
inline unsigned MultiplyBF16(unsigned a, unsigned b) {
  const auto value = [](unsigned code) {
    const unsigned bits = code << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return double{wide};
  };
  return PackBF16(value(a) * value(b), value(a >> 16) * value(b >> 16));
}

inline float WidenF16(unsigned short code) {
  const unsigned bits = code & 0x7FFF;
  if (bits > 0x7C00) return __builtin_nanf("");
  const float magnitude = bits == 0x7C00 ? __builtin_inff() : MagnitudeOf(bits, 10, 15);
  return code == bits ? magnitude : -magnitude;
}

inline unsigned UnpackE4M3(unsigned short codes) {
  const auto value = [](unsigned code) {
    const float magnitude =
        (code & 0x7F) == 0x7F ? __builtin_nanf("") : MagnitudeOf(code & 0x7F, 3, 7);
    return (code & 0x80) != 0 ? -magnitude : magnitude;
  };
  return PackF16(value(codes), value(codes >> 8));
}

inline float MaxOrNaN(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a > b || (a == b && !__builtin_signbit(a)) ? a : b;
}
inline float MinOrNaN(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

}  // namespace graphopt::ops
