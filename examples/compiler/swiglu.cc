#include "swiglu.h"

#include <cmath>
#include <memory>
#include <span>

namespace acme {
namespace {

using graphopt::Call;
using graphopt::Match;
using graphopt::Registry;
using graphopt::Tensor;
using graphopt::Term;
using graphopt::Terms;

absl::StatusOr<graphopt::ResultTypes> Infer(const Call& call) {
  if (call.type(0) != call.type(1) || call.type(0).dtype != graphopt::DType::kF32) {
    return absl::InvalidArgumentError("expected two f32 tensors of one shape");
  }
  return graphopt::ResultTypes{call.type(0)};
}

// The op's meaning, against which both rules are checked.
absl::Status Evaluate(const Call& /*call*/, std::span<const Tensor> operands,
                      std::span<Tensor> results) {
  for (int64_t i = 0; i < results[0].numel(); ++i) {
    const double gate = operands[0].GetFloat(i);
    const auto activated = static_cast<float>(gate / (1 + std::exp(-gate)));
    results[0].SetFloat(i, activated * operands[1].GetFloat(i));
  }
  return absl::OkStatus();
}

// mul commutes, so this also finds mul(up, silu(gate)).
absl::Status AddFusion(Registry& registry) {
  const auto search = [](const Term& gate, const Term& up) -> Terms {
    return {Term::Call("mul", {Term::Call("silu", {gate}), up})};
  };
  const auto replace = [](const Term& gate, const Term& up) -> Terms {
    return {Term::Call("acme.swiglu", {gate, up})};
  };
  const auto extra_check = [](const Match& match) {
    return match["up"].is_value() && match.type("up") == match.type("gate") &&
           match.type("gate").dtype == graphopt::DType::kF32;
  };
  return registry.AddReplacement({.name = "acme.fuse", .numerics = graphopt::Numerics::kRounding},
                                 {"gate", "up"}, search, replace, extra_check);
}

// Every device but the reference runs the op in this form.
constexpr std::string_view kLowering = R"(
  phase lower
  rule acme.lower rounding {
    match   acme.swiglu(gate, up)
    replace gate * sigmoid(gate) * up
  })";

}  // namespace

absl::StatusOr<Registry> MakeRegistry() {
  const auto ops = std::make_shared<graphopt::OpTable>();
  absl::Status status = ops->Register({.signature = "acme.swiglu(Tensor gate, Tensor up)",
                                       .infer = Infer,
                                       .pointwise = true,
                                       .evaluate = Evaluate})
                            .status();
  if (!status.ok()) return status;
  Registry registry = Registry::Builtin(ops);
  status.Update(AddFusion(registry));
  status.Update(registry.AddRules(kLowering));
  if (!status.ok()) return status;
  return registry;
}

}  // namespace acme
