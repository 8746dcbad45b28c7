#include "kernels/internal/cuda/generator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "ir/internal/support/status.h"
#include "kernels/internal/cuda/phases.h"
#include "kernels/internal/cuda/shortcuts.h"

namespace graphopt::cuda {
namespace {

std::string FunctorName(const Instr& instr) {
  switch (instr.primitive) {
    case Primitive::kBitcast: return Cat("Bitcast<", TypeName(instr.dtype), ">");
#define GO_PRIMITIVE(name, types) \
  case Primitive::k##name: return #name;
#include "kernels/internal/primitives.def"
#undef GO_PRIMITIVE
    default: return "Select";
  }
}

std::string ConstantText(DType dtype, uint64_t bits) {
  return Cat("Constant<", TypeName(dtype), ">(U", 8 * SizeBytes(dtype), "{0x",
             absl::StrCat(absl::Hex(bits)), "})");
}

// Whether it is a function of the math library, whose last bit no standard fixes.
bool IsApproximate(const Instr& instr) {
  using enum Primitive;
  constexpr std::array kExact = {kTake, kConvert, kBitcast, kSelect,  kAbs,      kNeg,     kFloor,
                                 kCeil, kRound,   kTrunc,   kSqrt,    kAdd,      kSub,     kMul,
                                 kDiv,  kFmod,    kMaximum, kMinimum, kClampMin, kClampMax};
  return IsFloat(instr.dtype) && !instr.IsBlockMax() &&
         std::ranges::count(kExact, instr.primitive) == 0;
}

// By instruction, whether it depends on no memory, so that a compiler might work it out.
std::vector<bool> Foreseeable(const Kernel& kernel) {
  std::vector<bool> known;
  known.reserve(kernel.instrs.size());
  const auto is_known = [&](int value) { return value < 0 || known[value]; };
  for (const Instr& instr : kernel.instrs) {
    known.push_back(!instr.ReadsMemory() && std::ranges::all_of(instr.operands, is_known) &&
                    (instr.reduction < 0 || is_known(kernel.reductions[instr.reduction].value)));
  }
  return known;
}

class Generator {
 public:
  Generator(const Kernel& kernel, const Geometry& geometry, const Variation& variation,
            bool bundled)
      : kernel_(kernel),
        geometry_(geometry),
        variation_(variation),
        bundled_(bundled),
        foreseeable_(Foreseeable(kernel)),
        numbers_(bundled ? kBundleHeadWords : kernel.num_buffers + 2),
        lanes_(geometry.lanes),
        kept_loaded_(kernel.instrs.size()) {}

  Code KernelCode() {
    Body();
    return Finish("  const unsigned block = BlockIndex();\n", numbers_.end_word());
  }

  Code BundleCode(int num_words) {
    Body();
    return Finish(Cat("  const Member member = FindMember<", numbers_.end_word(), ", ",
                      kMemberHeadWords + kernel_.num_buffers, ">(args, args.Number<U32>(2));\n",
                      "  const unsigned block = BlockIndex() - member.first_block;\n"),
                  std::max(num_words, numbers_.end_word()));
  }

 private:
  Code Finish(std::string_view opening, int num_words) const {
    return numbers_.Finish(Cat("{\n", opening, text_, "}\n"), num_words);
  }

  void Body() {
    Line("using Index = ", geometry_.wide_index ? "U64" : "U32", ";");
    for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
      if (kernel_.instrs[i].scope == Scope::kKernel) Define(i);
    }
    FixedStores(0);
    if (kernel_.gate >= 0) Line("if (v", kernel_.gate, "[0] == 0) return;");
    for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
      if (!geometry_.fetched[i]) continue;
      Line("Words<", TypeName(kernel_.instrs[i].dtype), ", ", lanes_, "> ahead", i, "[",
           geometry_.batch, "];");
    }
    ForEachReduction(Reduction::Extent::kAll, [&](int i) { Line(ReducerType(i), " r", i, ";"); });
    if (bundled_) {
      MemberBody();
    } else if (kernel_.schedule == Kernel::Schedule::kTile) {
      TileBody();
    } else {
      RowBody();
    }
    ForEachReduction(Reduction::Extent::kColumn, [&](int i) {
      Open("s.FinishColumns(r", i, ", ", MeetingOf(i), ", [&](const auto& total, Index column) {");
      Outputs(i);
    });
    ForEachReduction(Reduction::Extent::kAll, [&](int i) {
      const std::string blocks =
          bundled_ ? "member.blocks" : numbers_.Text(geometry_.blocks, "U32");
      Open("FinishAll<", bundled_ ? 0 : Known(geometry_.blocks), ">(r", i, ", block, ", blocks,
           ", ", MeetingOf(i), ", [&](const auto& total) {");
      Outputs(i);
    });
  }

  template <typename... Parts>
  void Line(const Parts&... parts) {
    Append(text_, std::string(2 * depth_, ' '), parts..., "\n");
  }
  template <typename... Parts>
  void Open(const Parts&... parts) {
    Line(parts...);
    ++depth_;
  }
  void Close(std::string_view closing = "});") {
    --depth_;
    Line(closing);
  }

  template <typename F>
  void ForEachReduction(Reduction::Extent extent, const F& visit) {
    for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
      if (kernel_.reductions[i].extent == extent) visit(i);
    }
  }

  int last_dim() const { return static_cast<int>(kernel_.dims.size()) - 1; }
  int PassOf(int value) const { return kernel_.instrs[value].pass; }

  // As a skeleton's template argument.
  static int64_t Known(Number number) { return number.varies ? 0 : number.value; }

  // `field` is one of the kernel's own. All its uses share a word.
  template <typename T>
  const std::string& FieldText(const T& field, std::string_view type = "Index") {
    const auto [entry, is_new] = fields_.try_emplace({&field, std::string(type)});
    if (is_new) entry->second = numbers_.Text(variation_.Of(field), type);
    return entry->second;
  }

  // The product of the dims from `first` up to `end`.
  const std::string& DivisorText(int first, int end) {
    const auto [entry, is_new] = divisors_.try_emplace({first, end});
    if (is_new)
      entry->second =
          numbers_.Divisor(variation_.Extent(kernel_, first, end), geometry_.wide_index);
    return entry->second;
  }

  // In terms of the skeleton's `row` and `column`.
  std::string Address(const Access& access) {
    std::vector<std::string> terms;
    if (access.offset != 0 || variation_.Of(access.offset).varies)
      terms.push_back(Cat("Index{", FieldText(access.offset), "}"));
    for (int dim = last_dim(); dim >= 0; --dim) {
      if (access.strides[dim] == 0) continue;
      const bool of_rows = dim < kernel_.num_row_dims;
      const int end = of_rows ? kernel_.num_row_dims : last_dim() + 1;
      std::string& term = terms.emplace_back(of_rows ? "row" : "column");
      if (dim + 1 < end) Append(term, " / ", DivisorText(dim + 1, end));
      if (dim != 0 && dim != kernel_.num_row_dims) Append(term, " % ", DivisorText(dim, dim + 1));
      if (access.strides[dim] > 1) Append(term, " * ", FieldText(access.strides[dim]));
    }
    return terms.empty() ? "0" : Join(terms, " + ");
  }

  std::string Pointer(const Access& access, DType dtype) {
    return Cat("static_cast<", TypeName(dtype), "*>(args.at[",
               bundled_ ? "member.first_buffer + " : "", access.buffer, "]) + (", Address(access),
               ")");
  }

  // Of a load along `dim`.
  static int LanesLoaded(const Access& access, int dim, int lanes) {
    return access.strides[dim] == 0 ? 1 : lanes;
  }
  static bool MovesWords(const Access& access, int dim, int lanes) {
    return LanesLoaded(access, dim, lanes) == 1 || IsVectorAccess(access, dim, lanes);
  }

  // `verb` is the function for an access that moves as words.
  std::string LoadText(const Instr& load, int dim, int lanes, std::string_view verb = "Load") {
    const bool whole = MovesWords(load.access, dim, lanes);
    std::string text = Cat(whole ? verb : "Gather", "<", LanesLoaded(load.access, dim, lanes), ">(",
                           Pointer(load.access, load.dtype), ", ");
    if (!whole) Append(text, FieldText(load.access.strides[dim]), ", ");
    return Cat(text, site_++, ")");
  }

  void StoreLine(const Access& access, DType dtype, int dim, int lanes, const std::string& values) {
    const bool whole = lanes == 1 || IsVectorAccess(access, dim, lanes);
    const std::string pointer = Pointer(access, dtype);
    Line(whole ? "Store<" : "Scatter<", lanes, ">(", pointer, ", ",
         whole ? "" : Cat(FieldText(access.strides[dim]), ", "), values, ", ", site_++, ");");
  }

  std::string ResultText(int reduction, std::string_view reducer, int result) const {
    const uint64_t correction = std::bit_cast<uint64_t>(kernel_.reductions[reduction].correction);
    return Cat(reducer, ".Result(", result, ", ",
               correction == 0 ? "0" : ConstantText(DType::kF64, correction) + "[0]", ")");
  }

  // Where sizes vary, a number may be a literal for one shape and an argument for the next. The
  // result must be the same, so no compiler may evaluate an approximation in its own way.
  std::string OperandText(const Instr& user, int operand) {
    if (!variation_.expected() || !foreseeable_[operand] || !IsApproximate(user))
      return Cat("v", operand);
    if (zero_.empty()) zero_ = numbers_.Text({0, true}, "U32");
    return Cat("Hide(v", operand, ", ", zero_, ")");
  }

  std::string Expression(int index) {
    const Instr& instr = kernel_.instrs[index];
    if (std::string shortcut = ShortcutFor(kernel_, index); !shortcut.empty()) return shortcut;
    const std::string type = TypeName(instr.dtype);
    std::vector<std::string> operands;
    for (const int operand : instr.operands) {
      if (operand >= 0) operands.push_back(OperandText(instr, operand));
    }
    switch (instr.primitive) {
      case Primitive::kConstant:
        if (!variation_.Of(instr.bits).varies) return ConstantText(instr.dtype, instr.bits);
        return Cat("Constant<", type, ">(",
                   FieldText(instr.bits, Cat("U", 8 * SizeBytes(instr.dtype))), ")");
      case Primitive::kReduced:
        return ResultText(instr.reduction, Cat("r", instr.reduction), instr.result);
      case Primitive::kConvert: return Cat("ConvertLanes<", type, ">(", operands[0], ")");
      case Primitive::kIndex: {
        const std::string first = Address(instr.access);
        return Cat("Indices<", type, ", ", LanesLoaded(instr.access, last_dim(), lanes_), ">(",
                   first, ", ", FieldText(instr.access.strides.back()), ")");
      }
      case Primitive::kTake: {
        const std::string source = Pointer(instr.access, instr.dtype);
        return Cat("Take(", source, ", ", operands[0], ", ", FieldText(instr.bits, "I64"), ", ",
                   site_++, ")");
      }
      case Primitive::kMaxAcross: return MaxAcrossText(operands[0]);
      case Primitive::kLoad: break;
      default: return Cat("Map<", FunctorName(instr), ">(", Join(operands), ")");
    }
    if (geometry_.staged_loads.contains(index))
      return Cat("in", index, ".Get<", lanes_, ", false>(down, across)");
    if (geometry_.fetched[index] && lanes_ == geometry_.lanes)
      return Cat("Unpack(ahead", index, "[step])");
    if (!geometry_.kept[index]) return LoadText(instr, last_dim(), lanes_);
    return Cat(MovesWords(instr.access, last_dim(), lanes_) ? "Unpack" : "", "(kept", index,
               "[step])");
  }

  std::string MaxAcrossText(const std::string& values) const {
    return Cat("MaxAcross<", kernel_.block_side, ", ", lanes_, ">(", values, ")");
  }

  void Define(int index) { Define(index, Expression(index)); }
  void Define(int index, const std::string& expression) {
    Line("const auto v", index, " = ", expression, ";");
    if (IsSharedDivisor(kernel_, index)) Line("const SharedDivisors by", index, "(v", index, ");");
  }

  std::string ReducerType(int index) const {
    const Reduction& reduction = kernel_.reductions[index];
    constexpr std::array kOpenings = {"Fold<Add, ", "Fold<Maximum, ", "Fold<Minimum, ", "Spread<",
                                      "ExpFold<"};
    return Cat(kOpenings[static_cast<size_t>(reduction.kind)],
               TypeName(kernel_.instrs[reduction.value].dtype), ">");
  }

  std::string MeetingOf(int reduction) {
    std::string bytes;
    std::string counter;
    if (bundled_) {
      int before = 0;
      int all = 0;
      for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
        if (i == reduction) before = all;
        all += ReducerBytes(kernel_, kernel_.reductions[i]);
      }
      bytes = Cat("member.first_block * ", all, " + member.blocks * ", before);
      counter = Cat("member.index * ", kernel_.reductions.size(), " + ", reduction);
    } else {
      bytes = numbers_.Text(geometry_.meetings[reduction].first_byte, "I64");
      counter = numbers_.Text(geometry_.meetings[reduction].first_counter, "I64");
    }
    const int scratch = bundled_ ? 0 : kernel_.num_buffers;
    return Cat("Meeting{static_cast<char*>(args.at[", scratch, "]) + ", bytes,
               ", static_cast<U32*>(args.at[", scratch + 1, "]) + ", counter, ", ", site_++, "}");
  }

  // The body of the function that receives a finished reduction as `total`.
  void Outputs(int index) {
    for (const auto& [result, dtype, access] : kernel_.reductions[index].outputs) {
      StoreLine(
          access, dtype, last_dim(), 1,
          Cat("ConvertLanes<", TypeName(dtype), ">(", ResultText(index, "total", result), ")"));
    }
    Close();
  }

  // After the first pass, there is one row and one block.
  void FixedStores(int pass) {
    for (const auto& [value, access] : kernel_.stores) {
      if (!access.IsFixed() || PassOf(value) != pass) continue;
      Open("if (block == 0 && ThreadIndex() == 0) {");
      StoreLine(access, kernel_.instrs[value].dtype, last_dim(), 1, Cat("v", value));
      Close("}");
    }
  }

  void RowStores(int pass) {
    for (const Store& store : kernel_.stores) {
      if (!kernel_.IsPerRow(store) || PassOf(store.value) != pass) continue;
      Open("if (active && s.place == 0) {");
      StoreLine(store.access, kernel_.instrs[store.value].dtype, last_dim(), 1,
                Cat("v", store.value));
      Close("}");
    }
  }

  // Of the points that share an address, as those of a block share its scale, the first stores.
  void ElementStore(const Store& store) {
    const Ints& strides = store.access.strides;
    std::vector<std::string> firsts;
    const auto test = [&](std::string_view position, int first_dim, int end) {
      int dim = end;
      while (dim > first_dim && strides[dim - 1] == 0) --dim;
      if (dim < end) firsts.push_back(Cat(position, " % ", DivisorText(dim, end), " == 0"));
    };
    test("column", kernel_.num_row_dims, last_dim() + 1);
    test("row", 0, kernel_.num_row_dims);
    if (!firsts.empty()) Open("if (", Join(firsts, " && "), ") {");
    StoreLine(store.access, kernel_.instrs[store.value].dtype, last_dim(),
              strides.back() == 0 ? 1 : lanes_, Cat("v", store.value));
    if (!firsts.empty()) Close("}");
  }

  // The whole fetcher, and the opening of the body.
  void OpenBatch(int pass, std::string_view first_argument, std::string_view parameters) {
    Open("s.ForEachBatch<", geometry_.batch, ">(", first_argument, ", [&](", parameters, ") {");
    for (const int i : kernel_.ElementInstrs(pass)) {
      if (!geometry_.fetched[i]) continue;
      Line("ahead", i, "[step] = ", LoadText(kernel_.instrs[i], last_dim(), lanes_, "Fetch"), ";");
    }
    --depth_;
    Open("}, [&](", parameters, ") {");
  }

  void ElementBody(int pass) {
    for (const int index : kernel_.ElementInstrs(pass)) Define(index);
    Effects(pass);
  }

  // The stores and reductions, and the end of the body.
  void Effects(int pass) {
    for (int i = 0; i < std::ssize(kernel_.stores); ++i) {
      const auto& [value, access] = kernel_.stores[i];
      if (access.IsFixed() || kernel_.IsPerRow(kernel_.stores[i]) || PassOf(value) != pass)
        continue;
      if (geometry_.staged_stores.contains(i)) {
        Line("out", i, ".Put<", lanes_, ", false>(down, across, v", value, ");");
      } else {
        ElementStore(kernel_.stores[i]);
      }
    }
    for (int i = 0; i < std::ssize(kernel_.reductions); ++i) {
      const Reduction& reduction = kernel_.reductions[i];
      if (PassOf(reduction.value) != pass) continue;
      if (reduction.extent == Reduction::Extent::kColumn) {
        Line("TakeColumns(r", i, kernel_.schedule == Kernel::Schedule::kRow ? "[step]" : "", ", v",
             reduction.value, ");");
      } else {
        Line("r", i, ".Take<", lanes_, ">(v", reduction.value, ");");
      }
    }
    Close();
  }

  // `opening` has the template's first arguments, and `more` any further members.
  void DeclareSchedule(std::string_view opening, const std::vector<Number>& members,
                       std::string_view more = "") {
    std::vector<int64_t> known(members.size());
    std::ranges::transform(members, known.begin(), Known);
    std::vector<std::string> values;
    values.reserve(members.size());
    for (const Number member : members) values.push_back(numbers_.Text(member, "Index"));
    Line("const ", opening, ", ", Join(known), "> s{", Join(values), more, "};");
  }

  // All of a row's loads start before anything waits for one.
  void LoadKept(int pass) {
    std::vector<int> loads = kernel_.ElementInstrs(pass);
    std::erase_if(loads, [&](int i) { return !geometry_.kept[i] || kept_loaded_[i]; });
    if (loads.empty()) return;
    for (const int i : loads) {
      const Instr& load = kernel_.instrs[i];
      Line(MovesWords(load.access, last_dim(), lanes_) ? "Words<" : "Vec<", TypeName(load.dtype),
           ", ", LanesLoaded(load.access, last_dim(), lanes_), "> kept", i, "[", geometry_.steps,
           "];");
      kept_loaded_[i] = true;
    }
    Open("s.ForEachVector<true>(active, [&](Index column, int step) {");
    for (const int i : loads)
      Line("kept", i, "[step] = ", LoadText(kernel_.instrs[i], last_dim(), lanes_, "Fetch"), ";");
    Close();
  }

  void PassOverRow(int pass) {
    LoadKept(pass);
    if (geometry_.batch > 1) {
      OpenBatch(pass, "active", "Index column, int step");
    } else {
      Open("s.ForEachVector<", geometry_.steps > 0 ? "true" : "false",
           ">(active, [&](Index column, int step) {");
    }
    ElementBody(pass);
  }

  void MemberBody() {
    Line("const auto size = static_cast<Index>(member.size);");
    Line("const RowSchedule<Index, ", lanes_, ", 1, 1, 0, kBlockThreads, 0, 1> s{1, size - size % ",
         lanes_, ", kBlockThreads, member.blocks, 1, block};");
    Line("const bool active = true;");
    PassOverRow(0);
    lanes_ = 1;
    Open("s.ForEachLeftOver(size, [&](Index column) {");
    ElementBody(0);
  }

  void RowBody() {
    DeclareSchedule(Cat("RowSchedule<Index, ", lanes_, ", ", std::max(geometry_.steps, 1)),
                    {geometry_.rows, geometry_.columns, geometry_.line_threads, geometry_.pieces,
                     geometry_.row_blocks},
                    ", block");
    ForEachReduction(Reduction::Extent::kColumn, [&](int i) {
      Line(ReducerType(i), " r", i, "[", geometry_.steps, "][", lanes_, "];");
    });
    Open("s.ForEachRow([&](Index row, bool active) {");
    ForEachReduction(Reduction::Extent::kRow, [&](int i) { Line(ReducerType(i), " r", i, ";"); });
    for (int pass = 0; pass < kernel_.num_passes; ++pass) {
      for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
        if (kernel_.instrs[i].scope == Scope::kRow && PassOf(i) == pass) Define(i);
      }
      if (pass > 0) FixedStores(pass);
      RowStores(pass);
      PassOverRow(pass);
      ForEachReduction(Reduction::Extent::kRow, [&](int i) {
        if (PassOf(kernel_.reductions[i].value) != pass) return;
        Open("s.FinishRow(r", i, ", row, active, ", MeetingOf(i), ", [&](const auto& total) {");
        Outputs(i);
      });
    }
    Close();
  }

  void DeclareStaging(std::string_view name, int key, DType dtype, int offset) {
    Line("const Staging<", TypeName(dtype), ", ", geometry_.tile_rows.value, "> ", name, key,
         "{reinterpret_cast<", TypeName(dtype), "*>(SharedMemory() + ", offset, ")};");
  }

  void PassOverBand(const Phase& phase) {
    const int64_t threads = geometry_.line_threads.value;
    const int64_t steps = kernel_.block_side * threads / kBlockThreads;
    for (const int i : phase.maxima) Line("Fold<Maximum, F32> tops", i, "[", lanes_, "];");
    for (const int i : phase.held)
      Line("Words<", TypeName(kernel_.instrs[i].dtype), ", ", lanes_, "> held", i, "[", steps,
           "];");
    Open(
        "s.ForEachVectorOfBand<", steps,
        ">(top, band, [&](Index row, Index column, int down, int across, int step, bool active) {");
    for (const int i : phase.instrs) {
      const bool recalled = std::ranges::count(phase.recalled, i) > 0;
      Define(i, recalled ? Cat("Unpack(held", i, "[step])") : Expression(i));
    }
    if (phase.maxima.empty()) {
      Line("if (!active) return;");
      return Effects(0);
    }
    for (const int i : phase.held) Line("held", i, "[step] = AsWords<", lanes_, ">(v", i, ");");
    for (const int i : phase.maxima)
      Line("TakeColumns(tops", i, ", v", kernel_.instrs[i].operands[0], ");");
    Close();
    for (const int i : phase.maxima) {
      const std::string down = Cat("MaxDown<", threads, ">(tops", i, ")");
      Define(i, kernel_.instrs[i].primitive == Primitive::kMaxDown ? down : MaxAcrossText(down));
    }
    for (const int i : phase.follows) Define(i);
  }

  void TileBody() {
    constexpr std::string_view kVisitor =
        "(top, [&](Index row, Index column, int down, int across) {";
    const int down_dim = kernel_.num_row_dims - 1;
    const int down_lanes = geometry_.down_lanes;
    DeclareSchedule(Cat("TileSchedule<Index, ", lanes_),
                    {geometry_.rows, geometry_.columns, geometry_.line_threads, geometry_.tile_rows,
                     geometry_.pieces, geometry_.strips});
    ForEachReduction(Reduction::Extent::kColumn,
                     [&](int i) { Line(ReducerType(i), " r", i, "[", lanes_, "];"); });
    Open("s.ForEachTile([&](Index top) {");
    for (const auto& [i, offset] : geometry_.staged_loads) {
      const Instr& instr = kernel_.instrs[i];
      DeclareStaging("in", i, instr.dtype, offset);
      Open("s.ForEachVectorDown<", down_lanes, ">", kVisitor);
      Line("in", i, ".Put<", down_lanes, ", true>(down, across, ",
           LoadText(instr, down_dim, down_lanes), ");");
      Close();
    }
    for (const auto& [i, offset] : geometry_.staged_stores) {
      DeclareStaging("out", i, kernel_.instrs[kernel_.stores[i].value].dtype, offset);
    }
    if (!geometry_.staged_loads.empty()) Line("Barrier();");
    if (kernel_.block_side > 0) {
      Open("for (Index band = 0; band < s.tile_rows; band += ", kernel_.block_side, ") {");
      for (const Phase& phase : PhasesOf(kernel_)) PassOverBand(phase);
      Close("}");
    } else if (geometry_.batch > 1) {
      OpenBatch(0, "top", "Index row, Index column, int down, int across, int step");
      ElementBody(0);
    } else {
      Open("s.ForEachVector", kVisitor);
      ElementBody(0);
    }
    if (!geometry_.staged_stores.empty()) Line("Barrier();");
    for (const auto& [i, offset] : geometry_.staged_stores) {
      const auto& [value, access] = kernel_.stores[i];
      Open("s.ForEachVectorDown<", down_lanes, ">", kVisitor);
      StoreLine(access, kernel_.instrs[value].dtype, down_dim, down_lanes,
                Cat("out", i, ".Get<", down_lanes, ", true>(down, across)"));
      Close();
    }
    if (!geometry_.staged_loads.empty() || !geometry_.staged_stores.empty()) Line("Barrier();");
    Close();
  }

  const Kernel& kernel_;
  const Geometry& geometry_;
  const Variation& variation_;
  const bool bundled_;
  const std::vector<bool> foreseeable_;
  NumberWriter numbers_;
  std::map<std::pair<const void*, std::string>, std::string> fields_;
  std::map<std::pair<int, int>, std::string> divisors_;
  std::string zero_;
  int lanes_;
  std::vector<bool> kept_loaded_;
  std::string text_;
  size_t depth_ = 1;
  int site_ = 0;
};

}  // namespace

std::string TypeName(DType dtype) {
  return dtype == DType::kBool ? "U8" : absl::AsciiStrToUpper(ToString(dtype));
}

Code GenerateKernel(const Kernel& kernel, const Geometry& geometry, const Variation& variation) {
  return Generator(kernel, geometry, variation, false).KernelCode();
}

Code GenerateBundle(const Kernel& kernel, const Geometry& geometry, const Variation& variation,
                    int num_words) {
  return Generator(kernel, geometry, variation, true).BundleCode(num_words);
}

}  // namespace graphopt::cuda
