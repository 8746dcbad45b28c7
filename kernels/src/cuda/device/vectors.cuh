// The few neighbouring elements that one thread holds, and their way to and from memory.
namespace graphopt::ops {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

template <int Count>
struct Pointers {
  void* at[Count];
};

// A vector of one lane stands for that value in every lane.
template <typename T, int Lanes = 1>
struct Vec {
  T lanes[Lanes];

  GO_INLINE T operator[](int lane) const { return lanes[Lanes == 1 ? 0 : lane]; }
};

GO_INLINE constexpr int Widest(int a, int b = 1, int c = 1) { return a > 1 ? a : b > 1 ? b : c; }

// A primitive, by one instruction where there is one for what takes several in C++. At the speed of
// an H100's memory, an FP8 cast has time for some 25 instructions an element.
template <typename Op, typename... T>
GO_INLINE auto Apply(T... operands) {
#if GO_HAS_FP8_CONVERSION
  if constexpr (kSame<Op, Maximum> && (kSame<T, F32> && ...)) {
    return MaxOrNaN(operands...);
  } else if constexpr (kSame<Op, Minimum> && (kSame<T, F32> && ...)) {
    return MinOrNaN(operands...);
  } else if constexpr (kSame<Op, Convert<F32>> && (kSame<T, F16> && ...)) {
    return WidenF16(static_cast<U16>(operands)...);
  } else if constexpr (kSame<Op, Convert<F32>> && (kSame<T, E5M2> && ...)) {
    return WidenF16(static_cast<U16>(static_cast<U16>(operands) << 8)...);
  } else
#endif
    return Op::Apply(operands...);
}

template <typename Op, typename... T, int... Lanes>
GO_INLINE auto Map(const Vec<T, Lanes>&... operands) {
  constexpr int kLanes = Widest(Lanes...);
  Vec<decltype(Op::Apply(operands[0]...)), kLanes> result;
  GO_UNROLL
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = Apply<Op>(operands[i]...);
  return result;
}

template <typename To, typename From, int Lanes>
GO_INLINE Vec<To, Lanes> ConvertLanes(const Vec<From, Lanes>& values) {
#if GO_HAS_FP8_CONVERSION
  if constexpr (Lanes > 1 && (kSame<To, E4M3FN> || kSame<To, E5M2>)) {
    Vec<To, Lanes> result;
    GO_UNROLL
    for (int i = 0; i < Lanes; i += 2) {
      U32 pair =
          kSame<To, E5M2> ? PackE5M2(values[i], values[i + 1]) : PackE4M3(values[i], values[i + 1]);
      // The instruction saturates, where PyTorch's e5m2 goes on to the next code, infinity.
      constexpr F32 kOverflow = 61440;
      if (kSame<To, E5M2> && fabsf(values[i]) >= kOverflow) pair += 1;
      if (kSame<To, E5M2> && fabsf(values[i + 1]) >= kOverflow) pair += 1 << 8;
      result.lanes[i] = static_cast<To>(pair & 0xFF);
      result.lanes[i + 1] = static_cast<To>(pair >> 8);
    }
    return result;
  } else if constexpr (Lanes > 1 && (kSame<To, BF16> || kSame<To, F16>)) {
    Vec<U32, Lanes / 2> pairs;
    GO_UNROLL
    for (int i = 0; i < Lanes; i += 2) {
      pairs.lanes[i / 2] =
          kSame<To, F16> ? PackF16(values[i], values[i + 1]) : PackBF16(values[i], values[i + 1]);
    }
    return BitCast<Vec<To, Lanes>>(pairs);
  } else if constexpr (Lanes > 1 && kSame<From, E4M3FN> && kSame<To, F32>) {
    const auto codes = BitCast<Vec<U16, Lanes / 2>>(values);
    Vec<U32, Lanes / 2> pairs;
    GO_UNROLL
    for (int i = 0; i < Lanes / 2; ++i) pairs.lanes[i] = UnpackE4M3(codes.lanes[i]);
    return Map<Convert<F32>>(BitCast<Vec<F16, Lanes>>(pairs));
  } else
#endif
    return Map<Convert<To>>(values);
}

template <typename T, typename Bits>
GO_INLINE Vec<T> Constant(Bits bits) {
  return {{BitCast<T>(bits)}};
}

template <int Lanes>
GO_INLINE Vec<I64, Lanes> Indices(I64 first, I64 stride) {
  Vec<I64, Lanes> result;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) result.lanes[i] = first + i * stride;
  return result;
}

// What one memory instruction moves.
template <int Bytes>
struct alignas(Bytes) Word {
  U32 parts[Bytes / 4];
};
template <>
struct Word<2> {
  U16 parts;
};
template <>
struct Word<1> {
  U8 parts;
};

template <typename T, int Lanes>
struct Words {
  static constexpr int kBytes = sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16;
  static constexpr int kCount = sizeof(T) * Lanes / kBytes;
  Word<kBytes> words[kCount];
};

// The elements are neighbours, and aligned as their words are. A thread goes on until it first
// looks at the words, so it can have several loads under way.
template <int Lanes, typename T>
GO_INLINE Words<T, Lanes> Fetch(const T* from, int site) {
  using W = Words<T, Lanes>;
  W loaded;
  GO_UNROLL
  for (int i = 0; i < W::kCount; ++i)
    loaded.words[i] = ReadGlobal(reinterpret_cast<const Word<W::kBytes>*>(from) + i, site);
  return loaded;
}

template <typename T, int Lanes>
GO_INLINE Vec<T, Lanes> Unpack(const Words<T, Lanes>& words) {
  return BitCast<Vec<T, Lanes>>(words);
}

template <int Lanes, typename T>
GO_INLINE Vec<T, Lanes> Load(const T* from, int site) {
  return Unpack(Fetch<Lanes>(from, site));
}

template <int Lanes, typename T, int Given>
GO_INLINE void Store(T* to, const Vec<T, Given>& values, int site) {
  using W = Words<T, Lanes>;
  Vec<T, Lanes> spread;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) spread.lanes[i] = values[i];
  const W stored = BitCast<W>(spread);
  GO_UNROLL
  for (int i = 0; i < W::kCount; ++i)
    WriteGlobal(reinterpret_cast<Word<W::kBytes>*>(to) + i, stored.words[i], site);
}

template <int Lanes, typename T>
GO_INLINE Vec<T, Lanes> Gather(const T* from, I64 stride, int site) {
  Vec<T, Lanes> result;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) result.lanes[i] = ReadGlobal(from + i * stride, site);
  return result;
}

template <typename T, int Lanes>
GO_INLINE Vec<T, Lanes> Take(const T* from, const Vec<I64, Lanes>& indices, I64 last, int site) {
  Vec<T, Lanes> result;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i)
    result.lanes[i] = ReadGlobal(from + ClampIndex(indices[i], last), site);
  return result;
}

template <int Lanes, typename T, int Given>
GO_INLINE void Scatter(T* to, I64 stride, const Vec<T, Given>& values, int site) {
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) WriteGlobal(to + i * stride, values[i], site);
}

}  // namespace graphopt::ops
