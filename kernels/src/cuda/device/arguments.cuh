// What a launch gives a kernel.
namespace graphopt::ops {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

// Divides by multiplying, following Granlund and Montgomery, "Division by invariant integers using
// multiplication" (1994). A dividend's top bit must be 0.
template <typename Index>
struct Divisor {
  Index value;
  Index multiplier;
  U32 shift;

  template <typename T>
  GO_INLINE friend Index operator/(T dividend, const Divisor& by) {
    const auto number = static_cast<Index>(dividend);
    return (HighProduct(number, by.multiplier) + number) >> by.shift;
  }
  template <typename T>
  GO_INLINE friend Index operator%(T dividend, const Divisor& by) {
    return dividend - dividend / by * by.value;
  }
};

// Each word is an address or a number.
template <int Count>
struct Arguments {
  void* at[Count];

  template <typename T>
  GO_INLINE T Number(unsigned word) const {
    return static_cast<T>(reinterpret_cast<U64>(at[word]));
  }
  template <typename Index>
  GO_INLINE Divisor<Index> By(unsigned word) const {
    return {Number<Index>(word), Number<Index>(word + 1), Number<U32>(word + 2)};
  }
};

// The member of a bundle that this block works on.
struct Member {
  unsigned index;
  unsigned first_block;
  unsigned blocks;
  U64 size;
  unsigned first_buffer;  // among the arguments
};

// From word `Table` on, each member has `Width` words: its first block with its number of blocks
// above that, its size, and its buffers.
template <unsigned Table, unsigned Width, int Count>
GO_INLINE Member FindMember(const Arguments<Count>& args, unsigned num_members) {
  unsigned low = 0;
  for (unsigned high = num_members; high - low > 1;) {
    const unsigned middle = (low + high) / 2;
    const bool starts_later = args.template Number<U32>(Table + middle * Width) > BlockIndex();
    high = starts_later ? middle : high;
    low = starts_later ? low : middle;
  }
  const unsigned word = Table + low * Width;
  const auto blocks = args.template Number<U64>(word);
  return {low, static_cast<U32>(blocks), static_cast<U32>(blocks >> 32),
          args.template Number<U64>(word + 1), word + 2};
}

}  // namespace graphopt::ops
