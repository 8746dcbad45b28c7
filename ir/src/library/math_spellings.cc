// The recorded ops that differ from a row of math.def by more than their names.
#include <ranges>

#include "ir/src/formats/aten_spellings.h"
#include "ir/src/status.h"

namespace graphopt {

void AddMathSpellings(std::map<std::string, Spelling, std::less<>>& all) {
  const auto add = [&](std::string_view targets, std::string_view op, Spelling spelling = {}) {
    spelling.op = OpTable::Builtin()->Find(op);
    for (const auto target : std::views::split(targets, ' ')) {
      all[std::string(target.begin(), target.end())] = spelling;
    }
  };
  for (const char* name : {"and", "or", "xor", "left_shift", "right_shift"}) {
    add(Cat("bitwise_", name, ".Scalar_Tensor"), Cat("bitwise_", name));
  }
  // Only the in-place form has an overload of this name.
  add("floor_divide.Tensor", "floor_divide");
  add("special_round", "round.decimals", {.op = {}, .implied = {{"decimals", 0}}});
  add("rrelu", "rrelu", {.op = {}, .renamed = {{"generator", ""}}});
  add("_log_softmax", "log_softmax", {.op = {}, .arguments = Spelling::Arguments::kResultDType});

  const Spelling same_tensor{.op = {}, .aliasing = Spelling::Aliasing::kAlways};
  add("positive", "alias", same_tensor);
  for (const char* name : {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
    add(name, name, same_tensor);

  const Spelling typed{.op = {}, .arguments = Spelling::Arguments::kResultDType};
  for (const char* name : {"rand", "randn", "normal.float_float"}) add(name, name, typed);
  const Spelling from_zero{.op = {}, .implied = {{"low", 0}}};
  add("randint", "randint.low", from_zero);
  add("randint_like", "randint_like.low_dtype", from_zero);
  add("bernoulli_ bernoulli_.float", "bernoulli.p", {.op = {}, .in_place = true});
  add("normal_", "normal_functional", {.op = {}, .in_place = true});

  // Without dropout or nested tensors, the CUDA kernels' other arguments and results say nothing.
  for (const char* kernel : {"flash", "efficient", "cudnn"}) {
    Spelling spelling{.op = {}, .implied = {{"kernel", kernel}}};
    spelling.renamed = {{"grad_out_", "grad_out"}};
    for (const char* unused : {"return_debug_mask", "cum_seq_q", "cum_seq_k", "max_q", "max_k",
                               "philox_seed", "philox_offset", "grad_input_mask"}) {
      spelling.renamed.emplace_back(unused, "");
    }
    const std::string name = Cat("_scaled_dot_product_", kernel, "_attention");
    add(name + "_backward", "graphopt.attention_backward", spelling);
    spelling.results = {0, 1, -1, -1, -1, -1, -1, -1, -1};
    add(name, "graphopt.attention", spelling);
  }
}

}  // namespace graphopt
