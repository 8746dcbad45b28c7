#include "tests/support/one_pass_graphs.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_replace.h"
#include "ir/internal/support/status.h"

namespace graphopt::test {
namespace {

struct Activation {
  std::string name;
  // Of `@x`, and for the gradient `@d`.
  std::string forward;
  std::string backward;
};

void AddActivation(std::vector<Producer>& all, const Activation& f) {
  const auto call = [](const std::string& text, const std::string& x, const std::string& d = "") {
    return absl::StrReplaceAll(text, {{"@x", x}, {"@d", d}});
  };
  const std::string sum = "\nsum$ = sum(y$, dim=@L)";
  all.push_back({f.name, "y$ = " + call(f.forward, "x$")});
  all.push_back({f.name + " backward", "y$ = " + call(f.backward, "x$", "d$"), 2});
  all.push_back({f.name + " backward and bias gradient",
                 "y$ = " + call(f.backward, "x$", "d$") + sum, 2, Producer::kWithColumnSum});
  all.push_back({"gated " + f.name,
                 "u$, v$ = split(wide$, @K, -1)\ny$ = mul(" + call(f.forward, "u$") + ", v$)", 2});
  all.push_back(
      {"gated " + f.name + " backward and bias gradient",
       Cat("u$, v$ = split(x$, @H, -1)\ny$ = cat([", call(f.backward, "u$", "mul(half$, v$)"),
           ", mul(half$, ", call(f.forward, "u$"), ")], -1)", sum),
       1.5, Producer::kWithColumnSum});
}

std::string Cast(std::string_view value, std::string_view scale) {
  return Cat("cast(clamp(mul(cast(", value, ", f32), ", scale, "), -448.0, 448.0), e4m3fn)");
}

// With a scale that fits the largest magnitude along `dims`.
std::string Fitted(const std::string& name, std::string_view dims, std::string_view then = "") {
  return Cat(name, "_by$ = mul(reciprocal(clamp(cast(amax(abs(m$), dim=", dims,
             ", keepdim=True), f32), 1e-12)), 448.0)\n", name, "$ = ", then,
             then.empty() ? "" : "(", Cast("m$", name + "_by$"), then.empty() ? "" : ")", "\n",
             name, "_scale$ = reciprocal(", name, "_by$)\n");
}

// The same for blocks of 128, along `dims` of the matrix seen as `split`.
std::string Blockwise(const std::string& name, std::string_view split, std::string_view dims,
                      std::string_view scales) {
  return absl::StrReplaceAll(
      Cat("N_blocks$ = reshape(m$, ", split, ")\nN_top$ = cast(amax(abs(N_blocks$), dim=", dims,
          ", keepdim=True), f32)\nN_by$ = mul(reciprocal(clamp(N_top$, 1e-12)), 448.0)\n",
          "N_cast$ = reshape(", Cast("N_blocks$", "N_by$"), ", [@M, @K])\n",
          "N_scale$ = reshape(reciprocal(N_by$), ", scales, ")\n"),
      {{"N_", name + "_"}});
}

// MXFP8 by the floor rule, of `matrix` seen as `split`, with blocks along `dim`.
std::string Blocks(const std::string& name, std::string_view matrix, std::string_view split,
                   int dim, std::string_view scales) {
  return absl::StrReplaceAll(
      Cat("N_blocks$ = reshape(", matrix, ", ", split,
          ")\nN_top$ = cast(amax(abs(N_blocks$), dim=[", dim, R"(], keepdim=True), f32)
          N_exponent$ = clamp(sub(bitwise_right_shift(bitcast(N_top$, i32), 23), 8), 0)
          N_by$ = bitcast(bitwise_left_shift(rsub(N_exponent$, 254), 23), f32)
          N_cast$ = )",
          Cast("N_blocks$", "N_by$"), "\nN_scale$ = reshape(bitcast(cast(N_exponent$, u8), e8m0), ",
          scales, ")\n"),
      {{"N_", name + "_"}});
}

}  // namespace

const std::vector<Producer>& Producers() {
  static const std::vector<Producer> producers = [] {
    std::vector<Producer> all = {
        {"nothing", "y$ = alias(x$)"},
        {"layer norm", "y$, mean$, rstd$ = layer_norm(x$, [@K], g$, b$)", 1, Producer::kNorm},
        {"zero-centred layer norm", "y$, mean$, rstd$ = layer_norm(x$, [@K], add(g$, 1), b$)", 1,
         Producer::kNorm},
        {"RMS norm", "y$ = rms_norm(x$, [@K], g$, 1e-5)", 1, Producer::kNorm},
        {"zero-centred RMS norm", "y$ = rms_norm(x$, [@K], add(g$, 1), 1e-5)", 1, Producer::kNorm},
        {"L2 norm", "y$ = mul(x$, rsqrt(add(sum(mul(x$, x$), dim=[-1], keepdim=True), 1e-6)))", 1,
         Producer::kNorm}};
    all.push_back({"gate backward by slices", R"(u$, v$ = split(x$, @H, -1)
        y$ = add(slice_backward(silu_backward(mul(half$, v$), u$), @S, -1, 0, @H, 1),
                 slice_backward(mul(half$, silu(u$)), @S, -1, @H, @K, 1)))",
                   1.5});
    const std::string gate = "sigmoid(mul(@x, 1.702))";
    for (const Activation& activation :
         std::vector<Activation>{{"gelu", R"(gelu(@x, approximate="tanh"))",
                                  R"(gelu_backward(@d, @x, approximate="tanh"))"},
                                 {"qgelu", "mul(@x, " + gate + ")",
                                  Cat("add(mul(@d, ", gate, "), mul(sigmoid_backward(mul(@d, @x), ",
                                      gate, "), 1.702))")},
                                 {"relu", "relu(@x)", "threshold_backward(@d, @x, 0)"},
                                 {"srelu", "pow(relu(@x), 2)", "mul(@d, mul(relu(@x), 2))"},
                                 {"silu", "silu(@x)", "silu_backward(@d, @x)"}}) {
      AddActivation(all, activation);
    }
    return all;
  }();
  return producers;
}

const std::vector<CastRecipe>& CastRecipes() {
  static const std::vector<CastRecipe> recipes = [] {
    const std::string given =
        Cat("plain$ = ", Cast("m$", "s$"), "\nq_scale$ = reciprocal(s$)\ntop$ = amax(abs(y$))\n");
    const std::string delayed = given + "q$ = alias(plain$)\n";
    const std::string also_transposed = "qt$ = t(q$)\nqt_scale$ = alias(q_scale$)\n";
    const std::string mx_rows =
        Blocks("q", "m$", "[@M, -1, 32]", 2, "[@M, -1]") + "q$ = reshape(q_cast$, [@M, @K])\n";
    const std::string mx_columns = Blocks("qt", "m$", "[-1, 32, @K]", 1, "[-1, @K]") +
                                   "qt$ = t(reshape(qt_cast$, [@M, @K]))\n";
    const std::string mx_of_transpose =
        Blocks("own", "t(m$)", "[@K, -1, 32]", 2, "[@K, -1]") +
        "qt$ = reshape(own_cast$, [@K, @M])\nqt_scale$ = t(own_scale$)\n";
    const std::string lines = Blockwise("q", "[@M, -1, 128]", "[2]", "[@M, -1]") +
                              Blockwise("qt", "[-1, 128, @K]", "[1]", "[-1, @K]") +
                              "q$ = alias(q_cast$)\nqt$ = t(qt_cast$)\n";
    const std::string tiles = Blockwise("q", "[-1, 128, @B, 128]", "[1, 3]", "[-1, @B]") +
                              "q$ = alias(q_cast$)\n" + also_transposed;
    const CastRecipe::Copy plain = {"q"};
    const CastRecipe::Copy transposed = {"qt", true};
    return std::vector<CastRecipe>{
        {"delayed", delayed, {plain}, "top"},
        {"delayed_both", delayed + also_transposed, {plain, transposed}, "top"},
        {"delayed_padded_both",
         given + "q$ = constant_pad_nd(plain$, [0, @P, 0, @Q])\n" + also_transposed,
         {plain, transposed},
         "top"},
        {"delayed_then_cat",
         given + "q$ = cat([plain$, full([@M, @P], 0, dtype=e4m3fn)], 1)\n",
         {plain},
         "top"},
        {"current", Fitted("q", "[0, 1]"), {plain}},
        {"current_both", Fitted("q", "[0, 1]") + also_transposed, {plain, transposed}},
        {"rowwise", Fitted("q", "[1]"), {plain}},
        {"rowwise_both", Fitted("q", "[1]") + Fitted("qt", "[0]", "t"), {plain, transposed}},
        {"mx_rows", mx_rows, {plain}, "", 32},
        {"mx_columns", mx_columns, {transposed}, "", 32},
        {"mx_both", mx_rows + mx_columns, {plain, transposed}, "", 32},
        {"mx_both_by_transposing", mx_of_transpose + mx_rows, {plain, transposed}, "", 32},
        {"blockwise_both", lines, {plain, transposed}, "", 128},
        {"blockwise_tiles", tiles, {plain, transposed}, "", 128}};
  }();
  return recipes;
}

std::string OnePassGraph::Add(const Producer& producer, const CastRecipe* recipe, DType dtype,
                              const Ints& shape) {
  std::string suffix = Cat("_", count_++);
  const int64_t width = shape.back();
  const int64_t rows = Product(shape) / width;
  const auto input = [&](std::string_view name, Ints dims, int64_t last) {
    dims.back() = last;
    inputs_.push_back(Cat(name, suffix, ": ", TensorType{dtype, dims}));
  };
  for (const char* name : {"x", "d"}) input(name, shape, width);
  input("wide", shape, 2 * width);
  input("half", shape, width / 2);
  for (const char* name : {"g", "b"}) input(name, {1}, width);
  inputs_.push_back(Cat("s", suffix, ": f32[]"));

  Ints leading(shape.size() - 1);
  std::iota(leading.begin(), leading.end(), 0);
  std::string text = producer.statements + "\n";
  if (recipe == nullptr) {
    results_.push_back("y" + suffix);
  } else {
    Append(text, "m$ = reshape(y$, [@M, @K])\n", recipe->statements);
    for (const CastRecipe::Copy& copy : recipe->copies)
      results_.insert(results_.end(), {copy.name + suffix, Cat(copy.name, "_scale", suffix)});
    if (!recipe->amax.empty()) results_.push_back(recipe->amax + suffix);
  }
  if (producer.kind == Producer::kWithColumnSum) results_.push_back("sum" + suffix);
  statements_ += absl::StrReplaceAll(text, {{"$", suffix},
                                            {"@K", Cat(width)},
                                            {"@B", Cat(shape.back() / 128)},
                                            {"@H", Cat(width / 2)},
                                            {"@M", Cat(rows)},
                                            {"@L", Cat(leading)},
                                            {"@S", Cat(shape)},
                                            {"@P", Cat(-width & 15)},
                                            {"@Q", Cat(-rows & 15)}});
  return suffix;
}

std::string OnePassGraph::Text() const {
  return Cat("graph(", Join(inputs_), ") {\n", statements_, "return ", Join(results_), " }");
}

std::string OnePassGraph::OutputOf(std::string_view value) const {
  return Cat("output_", std::ranges::find(results_, value) - results_.begin());
}

}  // namespace graphopt::test
