#include "graphopt/ir/op_table.h"

#include <array>
#include <ranges>
#include <utility>

#include "ir/internal/ops/signature.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"
#include "ir/src/ops/library/control.h"
#include "ir/src/ops/library/index.h"
#include "ir/src/ops/library/math.h"
#include "ir/src/ops/library/random.h"

namespace graphopt {
namespace {

enum Trait : uint8_t {
  kPlain = 0,
  kPointwise = 1,
  kCommutative = 2,
  kView = 4,
  kInexact = 8,
  kImpure = 16,
  kList = 32,     // PyTorch gives the results as a list, even if there is one
  kFused = 64,    // kernels take it, as they do every view
  kOwnStep = 128  // a product, a convolution or a routine
};

struct Row {
  std::string_view signature;
  infer::Function* infer;
  int traits;
  std::string_view other_names;
};

constexpr auto kRows = std::to_array<Row>({
#define GO_ROW(signature, inference, traits, other_names, ...) \
  {signature, infer::inference, traits, other_names},
#include "ir/src/ops/rows.def"
});

constexpr std::string_view kBuiltinPrefix = "builtin.";

bool Has(Op op, Trait trait) {
  return op != Op::kCustom && (kRows[static_cast<size_t>(op)].traits & trait) != 0;
}

// "torch.ops.aten.abs.default" is filed under "abs", and "acme.mix.default" under "acme.mix".
std::string_view Key(std::string_view name) {
  for (const std::string_view prefix : {"torch.ops.", "aten."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  constexpr std::string_view kDefault = ".default";
  if (name.ends_with(kDefault)) name.remove_suffix(kDefault.size());
  return name;
}

std::string_view BareName(std::string_view name) {
  return Key(name).substr(0, Key(name).find('.'));
}

}  // namespace

const uint32_t kNumBuiltinOps = kRows.size();

bool IsView(Op op) { return Has(op, kView); }
bool GivesList(Op op) { return Has(op, kList); }
bool IsFused(Op op) { return Has(op, kFused) || IsView(op); }
bool HasOwnStep(Op op) { return Has(op, kOwnStep); }
bool IsInexact(Op op) { return op == Op::kCustom || Has(op, kInexact); }

bool IsReduction(Op op) {
  return op != Op::kCustom && kRows[static_cast<size_t>(op)].infer == infer::Reduction;
}

std::string StoredName(const Graph& graph, NodeId node, const std::string& name) {
  const bool taken =
      OpOf(graph, node) != Op::kCustom && OpOf(graph.ops().Find(name)) == Op::kCustom;
  return taken ? Cat(kBuiltinPrefix, name) : name;
}

int OpDef::FindParam(std::string_view param) const {
  for (int i = 0; i < std::ssize(params); ++i) {
    if (params[i].name == param) return i;
  }
  return -1;
}

OpTable::OpTable() {
  std::vector<OpDef> defs(kRows.size());
  for (OpId id{0}; id.index < kRows.size(); ++id.index) {
    const Row& row = kRows[id.index];
    OpDef& def = defs[id.index];
    def.signature = row.signature;
    if (!ParseSignature(def).ok()) CheckFailed(__FILE__, __LINE__, def.signature.c_str());
    def.infer = [&row, id](const Call& call) { return row.infer(OpOf(id), call); };
    def.pure = !Has(OpOf(id), kImpure);
    def.pointwise = Has(OpOf(id), kPointwise);
    def.commutes = Has(OpOf(id), kCommutative) ? infer::Commutes : nullptr;
    // Only the two forms of a dropout or of attention share a name, and it means the pure one.
    if (def.pure || !Find(def.name)) by_name_[std::string(Key(def.name))] = id;
    for (const auto name : std::views::split(row.other_names, ' ')) {
      by_name_.emplace(Key({name.begin(), name.end()}), id);
    }
  }
  // A bare name that no row lists goes to the only row of its function.
  for (OpId id{0}; id.index < kRows.size(); ++id.index) {
    OpDef& def = defs[id.index];
    const std::string_view bare = BareName(def.name);
    const bool owns_bare =
        def.name.starts_with("aten.") && by_name_.emplace(bare, id).first->second == id;
    def.short_name = owns_bare ? bare : Key(def.name);
    if (OpOf(id) == Op::kCast) def.short_name = "cast";
    ops_.push_back(std::make_shared<const OpDef>(std::move(def)));
  }
}

const std::shared_ptr<const OpTable>& OpTable::Builtin() {
  static const auto* const kTable = new std::shared_ptr<const OpTable>(new OpTable);
  return *kTable;
}

absl::StatusOr<OpId> OpTable::Register(OpSpec spec) {
  OpDef def;
  static_cast<OpSpec&>(def) = std::move(spec);
  GO_RETURN_IF_ERROR(ParseSignature(def));
  if (!def.infer) return Invalid("op '", def.name, "' has no type inference");
  if (def.commutes != nullptr && def.params.size() < 2) {
    return Invalid("op '", def.name, "' needs two operands to commute");
  }
  def.short_name = Key(def.name);
  const OpId id{size()};
  if (def.short_name.starts_with(kBuiltinPrefix))
    return Invalid("op '", def.name, "': names that start with 'builtin.' mean built-in ops");
  if (const OpId old = Find(def.short_name); old && OpOf(old) == Op::kCustom)
    return absl::AlreadyExistsError(Cat("op '", def.name, "' is already registered"));
  by_name_[def.short_name] = id;
  ops_.push_back(std::make_shared<const OpDef>(std::move(def)));
  return id;
}

OpId OpTable::Find(std::string_view name) const {
  const bool builtin = name.starts_with(kBuiltinPrefix);
  const auto& names = builtin ? Builtin()->by_name_ : by_name_;
  const auto found = names.find(Key(name.substr(builtin ? kBuiltinPrefix.size() : 0)));
  return found == names.end() ? OpId{} : found->second;
}

}  // namespace graphopt
