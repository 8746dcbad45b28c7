#include "tests/fuzz/readers.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "graphopt/ir/io.h"
#include "graphopt/patterns/fp8.h"
#include "graphopt/patterns/fused_ops.h"
#include "graphopt/runtime/executable.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/src/formats/pt2/pickle.h"
#include "ir/src/formats/thunder/trace.h"
#include "ir/src/support/zip.h"

namespace graphopt::test {
namespace {

const Registry& Builtin() {
  static const Registry& registry = *new Registry(Registry::Builtin());
  return registry;
}

// Whatever loads or is rewritten must be valid, so a failure here is our own.
absl::Status Ours(const absl::Status& status) {
  return status.ok() ? status : Internal(status.message());
}

// Only an internal error ends the work, so that one refusal does not hide the later stages.
absl::Status Tolerated(const absl::Status& status) {
  return absl::IsInternal(status) ? status : absl::OkStatus();
}

// Only what takes a moment.
absl::Status RunIfSmall(const Graph& graph, const Registry& registry, const PlanSummary& plan,
                        Device device) {
  constexpr int64_t kMostElements = 1 << 12;
  for (ValueId value{0}; value.index < graph.value_id_limit(); ++value.index) {
    Ints shape = Evaluate(graph.type(value).shape);
    std::ranges::replace(shape, 0, 1);
    if (Product(shape) > kMostElements) return absl::OkStatus();
  }
  if (plan.peak_bytes > 64 * kMostElements || plan.steps.size() > 64) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(Executable executable,
                      Executable::Compile(graph, registry, {.device = device, .threads = 1}));
  return executable.Run(RandomInputs(graph, 0)).status();
}

absl::Status Plan(const Graph& graph, const Registry& registry, Device device) {
  GO_ASSIGN_OR_RETURN(const PlanSummary plan, DescribePlan(graph, registry, {.device = device}));
  // The emulator would start a compiler.
  return device == Device::kCudaEmu ? absl::OkStatus() : RunIfSmall(graph, registry, plan, device);
}

// `variant` picks the device, and sometimes an FP8 recipe.
absl::Status RewriteAndPlan(Graph graph, const Registry& registry, size_t variant) {
  GO_RETURN_IF_ERROR(Ours(Verify(graph)));
  constexpr std::array kDevices = {Device::kCpu, Device::kCudaEmu, Device::kReference};
  constexpr size_t kRecipes = 4;
  if (const size_t recipe = variant / kDevices.size() % (4 * kRecipes); recipe < kRecipes) {
    GO_RETURN_IF_ERROR(
        Tolerated(ConvertToFp8(graph, {static_cast<Fp8Options::Recipe>(recipe)}).status()));
  }
  GO_RETURN_IF_ERROR(Tolerated(Optimize(graph, registry).status()));
  GO_RETURN_IF_ERROR(Ours(Verify(graph)));
  GO_RETURN_IF_ERROR(Tolerated(Plan(graph, registry, kDevices[variant % kDevices.size()])));
  GO_RETURN_IF_ERROR(Ours(ParseGraph(PrintGraph(graph, {.stored = true})).status()));
  GO_RETURN_IF_ERROR(LowerFusedOps(graph, registry).status());
  return EncodePt2(graph).status();
}

// A mutated archive would only ever fail its checksum. So unless the input is an archive, it is the
// members themselves, each after a line "==== NAME".
std::string AsArchive(std::string_view bytes) {
  if (bytes.starts_with("PK")) return std::string(bytes);
  constexpr size_t kMaxName = 1000;
  std::vector<ZipMember> members;
  const std::vector<std::string> parts = absl::StrSplit(std::string(bytes), "\n==== ");
  for (const std::string& part : parts) {
    const size_t end = part.find('\n');
    if (end < kMaxName) members.push_back({part.substr(0, end), part.substr(end + 1)});
  }
  std::string archive;
  for (const Bytes& piece : EncodeZip(members)) archive += piece.view();
  return archive;
}

// Likewise, a header on a line of its own is given its length.
std::string AsSafetensors(std::string_view bytes) {
  const uint64_t length = bytes.find('\n');
  if (!bytes.starts_with('{') || length >= bytes.size()) return std::string(bytes);
  return Cat(std::string_view(reinterpret_cast<const char*>(&length), sizeof length),
             bytes.substr(0, length), bytes.substr(length + 1));
}

absl::StatusOr<Graph> Load(std::string_view reader, std::string_view bytes) {
  if (reader == "graph") return ParseGraph(bytes);
  if (reader == "pb") return DecodeProto(std::string(bytes), OpTable::Builtin());
  if (reader == "pt2") return DecodePt2(AsArchive(bytes), OpTable::Builtin());
  if (reader == "trace") return ParseTrace(bytes, "input");
  return Internal("there is no reader named '", reader, "'");
}

// The rules, and after any line "====" a graph for them to match in.
absl::Status ExerciseRules(std::string_view bytes) {
  constexpr std::string_view kDivider = "\n====\n";
  constexpr std::string_view kGraph = R"(
    graph(x: bf16[4, 16], w: bf16[16, 16], s: f32[], i: i64[4]) {
      y = relu(add(mm(x, t(w)), x))
      q = cast(clamp(mul(cast(y, f32), s), -448.0, 448.0), e4m3fn)
      return q, max(abs(y)), neg(neg(cat([x, y]))), sum(reshape(x, [2, 2, 16]), [1]), add(i, 1)
    })";
  const size_t end = bytes.find(kDivider);
  Registry registry = Builtin();
  GO_RETURN_IF_ERROR(registry.AddRules(bytes.substr(0, end)));
  GO_ASSIGN_OR_RETURN(
      Graph graph, ParseGraph(end < bytes.size() ? bytes.substr(end + kDivider.size()) : kGraph));
  return RewriteAndPlan(std::move(graph), registry, bytes.size());
}

}  // namespace

absl::Status Exercise(std::string_view reader, std::string_view bytes) {
  if (reader == "pickle") return UnpickleTensors(bytes).status();
  if (reader == "safetensors") {
    GO_ASSIGN_OR_RETURN(const TensorMap tensors, DecodeSafetensors(AsSafetensors(bytes)));
    std::string again;
    for (const Bytes& piece : EncodeSafetensors(tensors)) again += piece.view();
    return Ours(DecodeSafetensors(again).status());
  }
  if (reader == "rules") return ExerciseRules(bytes);
  GO_ASSIGN_OR_RETURN(Graph graph, Load(reader, bytes));
  return RewriteAndPlan(std::move(graph), Builtin(), bytes.size());
}

}  // namespace graphopt::test
