// The definition of graphopt.random_bits.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace graphopt::reference {

// Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
// easy as 1, 2, 3" (2011). Word 0 of each pair is the low half.
inline uint64_t Threefry(uint64_t counter, uint64_t key) {
  constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};
  constexpr uint32_t kParity = 0x1BD11BDA;
  std::array<uint32_t, 3> keys = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
  keys[2] = kParity ^ keys[0] ^ keys[1];
  auto low = static_cast<uint32_t>(counter);
  auto high = static_cast<uint32_t>(counter >> 32);
  for (uint32_t round = 0;; ++round) {
    if (round % 4 == 0) {
      const uint32_t injection = round / 4;
      low += keys[injection % 3];
      high += keys[(injection + 1) % 3] + injection;
    }
    if (round == 20) return uint64_t{high} << 32 | low;
    low += high;
    high = std::rotl(high, kRotations[round % 8]) ^ low;
  }
}

}  // namespace graphopt::reference
