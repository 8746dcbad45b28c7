// exp(x) = 2^n * (1 + r + r^2 * P(r)) in f32, where x = n * ln(2) + r and n is whole.
#pragma once

#include <array>

namespace graphopt::cpu {

inline constexpr float kLog2E = 1.44269504F;
// ln(2) in two parts, of which the first times any n is exact.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;
// Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the low bits.
inline constexpr float kRounder = 0x1.8p23F + 127;
// A minimax fit of P, with the highest power first. It is good to a quarter of the last place.
inline constexpr std::array kExpTerms = {0.0013946481F, 0.00836660154F, 0.0416662805F, 0.166665435F,
                                         0.5F};

}  // namespace graphopt::cpu
