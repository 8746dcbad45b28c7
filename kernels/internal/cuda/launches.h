// The launches that some work takes on a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// From CUDA 12.1 on, a launch takes 32,764 bytes of arguments.
inline constexpr int kMostWords = 4095;
// Its first occurrence in a kernel's text stands for the kernel's name.
inline constexpr std::string_view kNoName = "@";

// A kernel, and what to pass for its one parameter, which is an array of 64-bit words. Launches
// with the same text can share their compiled code.
struct Code {
  std::string text;
  std::vector<int64_t> words;
};

struct Launch {
  // A word to which the address of a buffer is added. After the work's own buffers come its scratch
  // memory and then its counters, if it has those.
  struct Address {
    int word;
    int buffer;
  };

  Code code;
  std::vector<Address> addresses = {};
  int64_t blocks = 1;
  int shared_bytes = 0;
  Traffic traffic = {};

  // For a kernel whose first words are all the buffers in turn.
  void PassInOrder(int num_buffers) {
    for (int i = 0; i < num_buffers; ++i) addresses.push_back({i, i});
  }
};

struct Launches {
  std::vector<Launch> list = {};
  int64_t scratch_bytes = 0;
  int64_t num_counters = 0;  // each a u32
  // The texts of kernels that other sizes are likely to need, and that are best compiled now.
  std::vector<std::string> likely = {};
};

}  // namespace graphopt::cuda
