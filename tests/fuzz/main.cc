// libFuzzer's entry points for the reader that GRAPHOPT_READER names.
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "tests/fuzz/mutator.h"
#include "tests/fuzz/readers.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  constexpr std::string_view kReader = GRAPHOPT_READER;
  const bool binary = kReader == "pb" || kReader == "pickle";
  if (binary || seed % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  graphopt::test::MutateToken(text, seed);
  return text.copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::Status status =
      graphopt::test::Exercise(GRAPHOPT_READER, {reinterpret_cast<const char*>(data), size});
  if (!absl::IsInternal(status)) return 0;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::abort();
}
