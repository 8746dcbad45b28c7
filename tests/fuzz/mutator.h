// Mutations that keep a text well formed, so that it gets past the parser.
#pragma once

#include <cstdint>
#include <string>

namespace graphopt::test {

// Changes one number or word: in one place, or everywhere, which keeps shapes that agree agreeing.
void MutateToken(std::string& text, uint32_t seed);

}  // namespace graphopt::test
