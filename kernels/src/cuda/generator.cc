#include "kernels/internal/cuda/generator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "ir/internal/support/status.h"

namespace graphopt::cuda {
namespace {

// A clamp differs from a maximum or minimum, which a GPU does in one instruction, only at zeros.
bool ClampsAtNonZero(const Kernel& kernel, const Instr& instr) {
  if (instr.primitive != Primitive::kClampMin && instr.primitive != Primitive::kClampMax)
    return false;
  const Instr& bound = kernel.instrs[instr.operands[1]];
  return bound.primitive == Primitive::kConstant && bound.dtype == DType::kF32 &&
         std::bit_cast<float>(static_cast<uint32_t>(bound.bits)) != 0;
}

std::string FunctorName(const Kernel& kernel, const Instr& instr) {
  if (ClampsAtNonZero(kernel, instr))
    return instr.primitive == Primitive::kClampMin ? "Maximum" : "Minimum";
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

class Generator {
 public:
  Generator(const Kernel& kernel, const Geometry& geometry)
      : kernel_(kernel),
        geometry_(geometry),
        lanes_(geometry.lanes),
        together_(std::ranges::any_of(kernel.instrs, &Instr::IsBlockMax)),
        defined_(kernel.instrs.size()) {}

  std::string Run(std::string_view name) {
    Open("GO_KERNEL(", name, ", ", kernel_.num_buffers + 2, ") {");
    Line("using Index = ", geometry_.wide_index ? "U64" : "U32", ";");
    for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
      if (kernel_.instrs[i].scope == Scope::kKernel) Define(i);
    }
    FixedStores(0);
    for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
      if (!geometry_.fetched[i]) continue;
      Line("Words<", TypeName(kernel_.instrs[i].dtype), ", ", lanes_, "> ahead", i, "[",
           geometry_.batch, "];");
    }
    ForEachReduction(Reduction::Extent::kAll, [&](int i) { Line(ReducerType(i), " r", i, ";"); });
    if (kernel_.schedule == Kernel::Schedule::kTile) {
      TileBody();
    } else {
      RowBody();
    }
    ForEachReduction(Reduction::Extent::kColumn, [&](int i) {
      Open("S::FinishColumns(r", i, ", ", MeetingOf(i), ", [&](const auto& total, Index column) {");
      Outputs(i);
    });
    ForEachReduction(Reduction::Extent::kAll, [&](int i) {
      Open("FinishAll<", geometry_.blocks, ">(r", i, ", ", MeetingOf(i),
           ", [&](const auto& total) {");
      Outputs(i);
    });
    Close("}");
    return std::move(text_);
  }

 private:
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

  // In terms of the skeleton's `row` and `column`.
  std::string Address(const Access& access) const {
    std::vector<std::string> terms;
    if (access.offset != 0) terms.push_back(Cat("Index{", access.offset, "}"));
    int64_t below = 1;
    for (int dim = last_dim(); dim >= 0; --dim) {
      if (dim == kernel_.num_row_dims - 1) below = 1;
      if (access.strides[dim] != 0) {
        const bool outermost = dim == 0 || dim == kernel_.num_row_dims;
        terms.push_back(Cat(dim < kernel_.num_row_dims ? "row" : "column",
                            below > 1 ? Cat(" / ", below) : "",
                            outermost ? "" : Cat(" % ", kernel_.dims[dim]),
                            access.strides[dim] > 1 ? Cat(" * ", access.strides[dim]) : ""));
      }
      below *= kernel_.dims[dim];
    }
    return terms.empty() ? "0" : Join(terms, " + ");
  }

  std::string Pointer(const Access& access, DType dtype) const {
    return Cat("static_cast<", TypeName(dtype), "*>(args.at[", access.buffer, "]) + (",
               Address(access), ")");
  }

  std::string LoadText(const Access& access, DType dtype, int dim, int lanes) {
    if (access.strides[dim] == 0) lanes = 1;
    if (lanes == 1 || IsVectorAccess(access, dim, lanes))
      return Cat("Load<", lanes, ">(", Pointer(access, dtype), ", ", site_++, ")");
    return Cat("Gather<", lanes, ">(", Pointer(access, dtype), ", ", access.strides[dim], ", ",
               site_++, ")");
  }

  void StoreLine(const Access& access, DType dtype, int dim, int lanes, const std::string& values) {
    const bool whole = lanes == 1 || IsVectorAccess(access, dim, lanes);
    Line(whole ? "Store<" : "Scatter<", lanes, ">(", Pointer(access, dtype), ", ",
         whole ? "" : Cat(access.strides[dim], ", "), values, ", ", site_++, ");");
  }

  std::string ResultText(int reduction, std::string_view reducer, int result) const {
    const uint64_t correction = std::bit_cast<uint64_t>(kernel_.reductions[reduction].correction);
    return Cat(reducer, ".Result(", result, ", ",
               correction == 0 ? "0" : ConstantText(DType::kF64, correction) + "[0]", ")");
  }

  std::string Expression(int index) {
    const Instr& instr = kernel_.instrs[index];
    std::vector<std::string> operands;
    for (const int operand : instr.operands) {
      if (operand >= 0) operands.push_back(Cat("v", operand));
    }
    switch (instr.primitive) {
      case Primitive::kConstant: return ConstantText(instr.dtype, instr.bits);
      case Primitive::kReduced:
        return ResultText(instr.reduction, Cat("r", instr.reduction), instr.result);
      case Primitive::kConvert:
        return Cat("ConvertLanes<", TypeName(instr.dtype), ">(", operands[0], ")");
      case Primitive::kIndex: {
        const int64_t stride = instr.access.strides.back();
        return Cat("Indices<", stride == 0 ? 1 : lanes_, ">(", Address(instr.access), ", ", stride,
                   ")");
      }
      case Primitive::kTake:
        return Cat("Take(", Pointer(instr.access, instr.dtype), ", ", operands[0], ", ", instr.bits,
                   ", ", site_++, ")");
      case Primitive::kMaxAcross: return Cat("MaxAcross<", lanes_, ">(", operands[0], ")");
      case Primitive::kMaxDown: return Cat("MaxDown<", lanes_, ">(", operands[0], ")");
      case Primitive::kLoad: break;
      default: return Cat("Map<", FunctorName(kernel_, instr), ">(", Join(operands), ")");
    }
    if (geometry_.staged_loads.contains(index))
      return Cat("in", index, ".Get<", lanes_, ", false>(down, across)");
    if (geometry_.fetched[index]) return Cat("Unpack(ahead", index, "[step])");
    if (geometry_.kept[index] && defined_[index]) return Cat("kept", index, "[step]");
    return Cat(geometry_.kept[index] ? Cat("kept", index, "[step] = ") : "",
               LoadText(instr.access, instr.dtype, last_dim(), lanes_));
  }

  void Define(int index) {
    Line("const auto v", index, " = ", Expression(index), ";");
    defined_[index] = true;
  }

  std::string ReducerType(int index) const {
    const Reduction& reduction = kernel_.reductions[index];
    constexpr std::array kOpenings = {"Fold<Add, ", "Fold<Maximum, ", "Fold<Minimum, ", "Spread<",
                                      "ExpFold<"};
    return Cat(kOpenings[static_cast<size_t>(reduction.kind)],
               TypeName(kernel_.instrs[reduction.value].dtype), ">");
  }

  std::string MeetingOf(int reduction) {
    const Geometry::Meeting& meeting = geometry_.meetings[reduction];
    return Cat("Meeting{static_cast<char*>(args.at[", kernel_.num_buffers, "]) + ",
               meeting.first_byte, ", static_cast<U32*>(args.at[", kernel_.num_buffers + 1, "]) + ",
               meeting.first_counter, ", ", site_++, "}");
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
      Open("if (BlockIndex() == 0 && ThreadIndex() == 0) {");
      StoreLine(access, kernel_.instrs[value].dtype, last_dim(), 1, Cat("v", value));
      Close("}");
    }
  }

  void RowStores(int pass) {
    for (const Store& store : kernel_.stores) {
      if (!kernel_.IsPerRow(store) || PassOf(store.value) != pass) continue;
      Open("if (active && ThreadIndex() % ", geometry_.line_threads, " == 0) {");
      StoreLine(store.access, kernel_.instrs[store.value].dtype, last_dim(), 1,
                Cat("v", store.value));
      Close("}");
    }
  }

  // Of the points that share an address, as those of a block share its scale, the first stores.
  void ElementStore(const Store& store) {
    const Ints& strides = store.access.strides;
    const int down_dim = kernel_.num_row_dims - 1;
    std::vector<std::string> firsts;
    if (strides.back() == 0) firsts.push_back(Cat("column % ", kernel_.dims.back(), " == 0"));
    if (down_dim >= 0 && strides[down_dim] == 0)
      firsts.push_back(Cat("row % ", kernel_.dims[down_dim], " == 0"));
    if (!firsts.empty()) Open("if (", Join(firsts, " && "), ") {");
    StoreLine(store.access, kernel_.instrs[store.value].dtype, last_dim(),
              strides.back() == 0 ? 1 : lanes_, Cat("v", store.value));
    if (!firsts.empty()) Close("}");
  }

  // The whole fetcher, and the opening of the body.
  void OpenBatch(int pass, std::string_view first_argument, std::string_view parameters) {
    Open("S::ForEachBatch<", geometry_.batch, ">(", first_argument, ", [&](", parameters, ") {");
    for (const int i : kernel_.ElementInstrs(pass)) {
      if (!geometry_.fetched[i]) continue;
      const Instr& instr = kernel_.instrs[i];
      Line("ahead", i, "[step] = Fetch<", lanes_, ">(", Pointer(instr.access, instr.dtype), ", ",
           site_++, ");");
    }
    --depth_;
    Open("}, [&](", parameters, ") {");
  }

  void ElementBody(int pass) {
    for (const int index : kernel_.ElementInstrs(pass)) Define(index);
    if (together_) Line("if (!active) return;");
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

  void RowBody() {
    Line("using S = RowSchedule<Index, ", kernel_.rows(), ", ", kernel_.columns(), ", ", lanes_,
         ", ", geometry_.line_threads, ", ", geometry_.pieces, ", ", geometry_.row_blocks, ">;");
    ForEachReduction(Reduction::Extent::kColumn,
                     [&](int i) { Line(ReducerType(i), " r", i, "[S::kSteps][", lanes_, "];"); });
    Open("S::ForEachRow([&](Index row, bool active) {");
    for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
      const Instr& instr = kernel_.instrs[i];
      if (!geometry_.kept[i]) continue;
      Line("Vec<", TypeName(instr.dtype), ", ", instr.access.strides.back() == 0 ? 1 : lanes_,
           "> kept", i, "[S::kSteps];");
    }
    ForEachReduction(Reduction::Extent::kRow, [&](int i) { Line(ReducerType(i), " r", i, ";"); });
    const bool unrolled = std::ranges::count(geometry_.kept, true) > 0 || kernel_.ReducesColumns();
    for (int pass = 0; pass < kernel_.num_passes; ++pass) {
      for (int i = 0; i < std::ssize(kernel_.instrs); ++i) {
        if (kernel_.instrs[i].scope == Scope::kRow && PassOf(i) == pass) Define(i);
      }
      if (pass > 0) FixedStores(pass);
      RowStores(pass);
      if (geometry_.batch > 1) {
        OpenBatch(pass, "active", "Index column, int step");
      } else {
        Open("S::ForEachVector<", unrolled ? "true" : "false",
             ">(active, [&](Index column, int step) {");
      }
      ElementBody(pass);
      ForEachReduction(Reduction::Extent::kRow, [&](int i) {
        if (PassOf(kernel_.reductions[i].value) != pass) return;
        Open("S::FinishRow(r", i, ", row, active, ", MeetingOf(i), ", [&](const auto& total) {");
        Outputs(i);
      });
    }
    Close();
  }

  void DeclareStaging(std::string_view name, int key, DType dtype, int offset) {
    Line("const Staging<", TypeName(dtype), "> ", name, key, "{reinterpret_cast<", TypeName(dtype),
         "*>(SharedMemory() + ", offset, ")};");
  }

  void TileBody() {
    constexpr std::string_view kVisitor =
        "(top, [&](Index row, Index column, int down, int across) {";
    const int down_dim = kernel_.num_row_dims - 1;
    const int down_lanes = geometry_.down_lanes;
    Line("using S = TileSchedule<Index, ", kernel_.rows(), ", ", kernel_.columns(), ", ", lanes_,
         ", ", geometry_.line_threads, ", ", geometry_.tile_rows, ", ", geometry_.pieces, ">;");
    ForEachReduction(Reduction::Extent::kColumn,
                     [&](int i) { Line(ReducerType(i), " r", i, "[", lanes_, "];"); });
    Open("S::ForEachTile([&](Index top) {");
    for (const auto& [i, offset] : geometry_.staged_loads) {
      const Instr& instr = kernel_.instrs[i];
      DeclareStaging("in", i, instr.dtype, offset);
      Open("S::ForEachVectorDown<", down_lanes, ">", kVisitor);
      Line("in", i, ".Put<", down_lanes, ", true>(down, across, ",
           LoadText(instr.access, instr.dtype, down_dim, down_lanes), ");");
      Close();
    }
    for (const auto& [i, offset] : geometry_.staged_stores) {
      DeclareStaging("out", i, kernel_.instrs[kernel_.stores[i].value].dtype, offset);
    }
    if (!geometry_.staged_loads.empty()) Line("Barrier();");
    if (together_) {
      Open(
          "S::ForEachVectorTogether(top, [&](Index row, Index column, int down, int across, bool "
          "active) {");
    } else if (geometry_.batch > 1) {
      OpenBatch(0, "top", "Index row, Index column, int down, int across, int step");
    } else {
      Open("S::ForEachVector", kVisitor);
    }
    ElementBody(0);
    if (!geometry_.staged_stores.empty()) Line("Barrier();");
    for (const auto& [i, offset] : geometry_.staged_stores) {
      const auto& [value, access] = kernel_.stores[i];
      Open("S::ForEachVectorDown<", down_lanes, ">", kVisitor);
      StoreLine(access, kernel_.instrs[value].dtype, down_dim, down_lanes,
                Cat("out", i, ".Get<", down_lanes, ", true>(down, across)"));
      Close();
    }
    if (!geometry_.staged_loads.empty() || !geometry_.staged_stores.empty()) Line("Barrier();");
    Close();
  }

  const Kernel& kernel_;
  const Geometry& geometry_;
  const int lanes_;
  // Whether a tile's body has barriers.
  const bool together_;
  std::vector<bool> defined_;
  std::string text_;
  size_t depth_ = 0;
  int site_ = 0;
};

}  // namespace

std::string TypeName(DType dtype) {
  return dtype == DType::kBool ? "U8" : absl::AsciiStrToUpper(ToString(dtype));
}

std::string GenerateKernel(std::string_view name, const Kernel& kernel, const Geometry& geometry) {
  return Generator(kernel, geometry).Run(name);
}

}  // namespace graphopt::cuda
