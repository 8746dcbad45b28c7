// Random calls of the ops of index.def: whatever their inference accepts, their rules must lower.
#include <array>

#include "ir/internal/ops/scalar_ranges.h"
#include "runtime/src/check/random.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

constexpr auto kSignatures = std::to_array<std::string_view>({
#define GO_LIBRARY_OP(signature, ...) signature,
#include "ir/src/ops/library/index.def"
#undef GO_LIBRARY_OP
});

// Operands must agree in many ways, so most sizes, ranks and numbers of a call are the same.
class CallMaker {
 public:
  explicit CallMaker(Random& random)
      : random_(random),
        dtype_(random.Pick({DType::kF32, DType::kF32, DType::kF32, DType::kF64, DType::kBF16,
                            DType::kI64, DType::kU8, DType::kBool})),
        rank_(random.Between(0, 5)),
        size_(random.Between(1, 3)),
        noise_(random.Pick({0.05, 0.3})) {}

  std::optional<Graph> Make(OpId op) && {
    bags_ = graph_.ops()[op].FindParam("offsets") >= 0;
    Args args;
    for (const Param& param : graph_.ops()[op].params) args.push_back(Any(param));
    const absl::StatusOr<NodeId> node = graph_.AddNode(op, std::move(args));
    if (!node.ok()) return std::nullopt;
    for (int i = 0; i < graph_.num_results(*node); ++i) graph_.AddOutput({graph_.result(*node, i)});
    return std::move(graph_);
  }

 private:
  Ints Shape(int64_t rank) {
    Ints shape(rank);
    for (int64_t& size : shape) size = random_.Chance(noise_) ? random_.Between(0, 4) : size_;
    return shape;
  }

  ValueId Operand(std::string_view name) {
    const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
    const bool indices = has("ind") || has("offset") || has("repeats") || has("sorter");
    const int64_t usual_rank = bags_ && indices ? 1 : rank_;
    Ints shape = Shape(random_.Chance(noise_) ? random_.Between(0, 2) : usual_rank);
    if (name == "theta") shape = {size_, 2, 3};
    const DType dtype = indices && random_.Chance(0.8) ? DType::kI64
                        : has("mask")                  ? DType::kBool
                                                       : dtype_;
    return Must(graph_.AddInput(Cat("x", graph_.inputs().size()), {dtype, shape}));
  }

  Ints List(std::string_view name) {
    if (name.ends_with("sizes") || name == "input_size" || name == "size") return Shape(rank_);
    if (name == "output_size") return Shape(random_.Between(1, 3));
    Ints items(random_.Chance(0.5) ? 1 : random_.Pick({0, 2, 2, 3, 4, 6}));
    const int64_t usual = name.find("pad") == name.npos ? 1 : 0;
    for (int64_t& item : items) item = random_.Chance(noise_) ? random_.Between(-2, 3) : usual;
    return items;
  }

  Arg Any(const Param& param) {
    using enum Param::Kind;
    if (param.default_value && random_.Chance(0.5)) return *param.default_value;
    if (param.optional && random_.Chance(0.5)) return {};
    switch (param.kind) {
      case kTensor: return Operand(param.name);
      case kTensors: {
        std::vector<ValueId> values(random_.Between(1, 3));
        for (ValueId& value : values) value = Operand(param.name);
        return values;
      }
      case kInt: return random_.Chance(0.4) ? 1 : random_.Between(-2, 4);
      case kBool: return random_.Chance(0.5);
      case kInts: return List(param.name);
      case kBools: return Ints{1, 1, 1};
      case kDType: return dtype_;
      case kString:
        return random_.Pick({"sum", "prod", "mean", "amax", "amin", "add", "multiply", "right",
                             "same", "reflect", "replicate", "circular"});
      default: return random_.Pick<Arg>({0, 2, -1.5, 0.5});
    }
  }

  Random& random_;
  Graph graph_;
  DType dtype_;
  int64_t rank_;
  int64_t size_;
  double noise_;  // the chance that a choice departs from the usual one
  bool bags_ = false;
};

TEST(IndexOps, LowerEveryCallThatLoads) {
  constexpr int kWantedCalls = 20;
  constexpr int kMostAttempts = 5000;
  Random random(1);
  for (const std::string_view signature : kSignatures) {
    const OpId op = OpTable::Builtin()->Find(signature.substr(0, signature.find('(')));
    int calls = 0;
    for (int attempt = 0; attempt < kMostAttempts && calls < kWantedCalls; ++attempt) {
      const std::optional<Graph> graph = CallMaker(random).Make(op);
      if (!graph || !CheckScalarRanges(*graph).ok()) continue;
      ++calls;
      const std::string outcome =
          Message(Executable::Compile(*graph, BuiltinRules(), {.device = Device::kReference}));
      EXPECT_EQ(outcome, "no error") << PrintGraph(*graph);
      if (outcome != "no error") break;
    }
    EXPECT_GT(calls, 0) << signature;
  }
}

}  // namespace
}  // namespace graphopt::test
