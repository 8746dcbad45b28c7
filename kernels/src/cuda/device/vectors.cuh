// A thread's vectors on their way to and from global memory.
namespace graphopt::ops {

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

template <int Lanes, typename T, int Given>
GO_INLINE Words<T, Lanes> AsWords(const Vec<T, Given>& values) {
  return BitCast<Words<T, Lanes>>(Repeat<Lanes>(values));
}

template <int Lanes, typename T>
GO_INLINE Vec<T, Lanes> Load(const T* from, int site) {
  return Unpack(Fetch<Lanes>(from, site));
}

template <int Lanes, typename T, int Given>
GO_INLINE void Store(T* to, const Vec<T, Given>& values, int site) {
  using W = Words<T, Lanes>;
  const W stored = AsWords<Lanes>(values);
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

template <typename T, typename Integer, int Lanes>
GO_INLINE Vec<T, Lanes> Take(const T* from, const Vec<Integer, Lanes>& indices, I64 last,
                             int site) {
  const auto bound = static_cast<Integer>(ClampMax::Apply<I64>(last, Identity<Minimum, Integer>()));
  Vec<T, Lanes> result;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) {
    const Integer index = ClampMax::Apply(ClampMin::Apply<Integer>(indices[i], 0), bound);
    result.lanes[i] = ReadGlobal(from + index, site);
  }
  return result;
}

template <int Lanes, typename T, int Given>
GO_INLINE void Scatter(T* to, I64 stride, const Vec<T, Given>& values, int site) {
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) WriteGlobal(to + i * stride, values[i], site);
}

}  // namespace graphopt::ops
