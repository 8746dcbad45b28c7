// Activations, norms and their gradients share a pass over the data with every kind of FP8 cast.
#include <algorithm>
#include <array>
#include <cmath>

#include "graphopt/runtime/verify.h"
#include "runtime/src/check/tolerance.h"
#include "tests/support/one_pass_graphs.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

constexpr std::array kDTypes = {DType::kF32, DType::kF16, DType::kBF16};

// What a plan does to a tensor of some number of elements.
struct Effort {
  // Steps that move at least a byte for each element, and the others.
  int passes = 0;
  int small_steps = 0;
  double bytes_per_element = 0;
};

Effort EffortOf(const Graph& graph, Device device, int64_t elements) {
  Effort effort;
  for (const PlanSummary plan = Must(DescribePlan(graph, BuiltinRules(), {.device = device}));
       const PlanSummary::Step& step : plan.steps) {
    const int64_t bytes = step.bytes_read + step.bytes_written;
    ++(bytes >= elements ? effort.passes : effort.small_steps);
    effort.bytes_per_element += static_cast<double>(bytes) / static_cast<double>(elements);
  }
  return effort;
}

// `bytes` leaves out scales, padding and reduction scratch, which get a tenth more.
void ExpectEffort(std::string_view text, int64_t elements, const Effort& most) {
  const Graph graph = Optimized(Parse(text));
  for (const Device device : {Device::kCudaEmu, Device::kCpu}) {
    const Effort got = EffortOf(graph, device, elements);
    EXPECT_EQ(got.passes, most.passes) << ToString(device);
    EXPECT_LE(got.small_steps, most.small_steps) << ToString(device);
    EXPECT_LE(got.bytes_per_element, most.bytes_per_element * 1.1) << ToString(device);
  }
}

// One pass reads the producer's operands and writes each copy, unless a second is unavoidable.
Effort Expected(const Producer& producer, const CastRecipe& recipe, DType dtype) {
  const double read = producer.loads * SizeBytes(dtype);
  const auto copies = static_cast<double>(recipe.copies.size());
  const bool padded = recipe.name == "delayed_padded_both" || recipe.name == "delayed_then_cat";
  const Effort one_pass = {1, padded ? 2 : 0, read + copies};
  // The second pass reads a lone operand again. Otherwise y may be stored for it.
  const double again = producer.loads == 1 ? read : 2.0 * SizeBytes(dtype);
  const Effort two_passes = {2, one_pass.small_steps + 1, one_pass.bytes_per_element + again};
  // A scale for the whole tensor or a whole column is known only after a pass.
  if (recipe.name.starts_with("current") || recipe.name == "rowwise_both") return two_passes;
  // A norm takes whole rows, and a transposed copy or a block takes tiles.
  const bool tiles = recipe.block > 0 || recipe.copies.back().transposed;
  return producer.kind == Producer::kNorm && tiles ? two_passes : one_pass;
}

class OnePassPlan : public ::testing::TestWithParam<size_t> {};

TEST_P(OnePassPlan, HasTheLeastPassesAndBytes) {
  const CastRecipe& recipe = CastRecipes()[GetParam()];
  std::vector<Ints> shapes = {{8191, 2040}, {7, 1171, 1990}};
  if (recipe.block > 0)
    shapes = {{8192, 2048}, recipe.block == 32 ? Ints{7, 1184, 1984} : Ints{7, 1152, 1792}};
  size_t turn = 0;
  for (const Producer& producer : Producers()) {
    for (const DType dtype : kDTypes) {
      const Ints& shape = shapes[turn++ % 2];
      SCOPED_TRACE(Cat(producer.name, " of ", TensorType{dtype, shape}));
      OnePassGraph text;
      text.Add(producer, &recipe, dtype, shape);
      ExpectEffort(text.Text(), Product(shape), Expected(producer, recipe, dtype));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Recipes, OnePassPlan, ::testing::Range(size_t{0}, CastRecipes().size()),
                         [](const auto& info) { return CastRecipes()[info.param].name; });

std::string NormBackward(DType dtype, const Ints& shape, bool with_weight_gradient) {
  Ints rows = shape;
  rows.back() = 1;
  const TensorType whole = {dtype, shape};
  return Cat("graph(d: ", whole, ", x: ", whole, ", extra: ", whole,
             ", r: ", TensorType{dtype == DType::kF64 ? dtype : DType::kF32, rows},
             ", g: ", TensorType{dtype, {shape.back()}}, R"() {
             dx, dg = _fused_rms_norm_backward(d, x, [)",
             shape.back(), R"(], r, g, [True, True])
             return add(dx, extra))",
             with_weight_gradient ? ", dg }" : " }");
}

// Rounding the weight's gradient to 16 bits is a small step of its own.
TEST(OnePass, TakesAnRmsNormsGradientsAndAnAddition) {
  for (const DType dtype : kDTypes) {
    for (const Ints& shape : {Ints{4096, 4096}, Ints{3, 1001, 777}}) {
      for (const bool both : {false, true})
        ExpectEffort(NormBackward(dtype, shape, both), Product(shape),
                     {1, both && dtype != DType::kF32 ? 1 : 0, 4.0 * SizeBytes(dtype)});
    }
  }
}

// Each differs from a fusion above in one thing, which one pass cannot do.
TEST(OnePass, LeavesNearMissesApart) {
  const auto passes = [](std::string_view statements) {
    SCOPED_TRACE(statements);
    const Graph graph = Optimized(
        Parse(Cat("graph(x: bf16[1024, 1024], d: bf16[1024, 1024], s: f32[]) {", statements, "}")));
    const int on_cpu = EffortOf(graph, Device::kCpu, 1024 * 1024).passes;
    EXPECT_EQ(EffortOf(graph, Device::kCudaEmu, 1024 * 1024).passes, on_cpu);
    return on_cpu;
  };
  // The cast needs the bias gradient.
  EXPECT_EQ(passes("y = gelu_backward(d, x)\nreturn cast(div(y, sum(y, dim=[0])), e5m2)"), 2);
  // The scale is the activation's own maximum.
  EXPECT_EQ(passes("y = silu(x)\nreturn cast(div(y, amax(abs(y))), e4m3fn)"), 2);
  // The gate's halves are too far apart to share their loads.
  EXPECT_EQ(passes("return cast(mul(cat([mul(x, d), mul(d, silu(x))], 0), s), e4m3fn)"), 2);
  // The norms are over more than the cache holds, or down the columns.
  EXPECT_EQ(passes("y, m, r = layer_norm(x, [1024, 1024])\nreturn cast(mul(y, s), e4m3fn)"), 2);
  EXPECT_EQ(passes("return cast(rms_norm(reshape(x, [2, -1]), [524288]), e4m3fn)"), 2);
  EXPECT_EQ(passes("return cast(mul(x, rsqrt(sum(mul(x, x), dim=[0]))), e4m3fn)"), 2);
  // A block is taller than a tile.
  EXPECT_EQ(passes(R"(b = reshape(x, [4, 256, 1024])
                      return cast(div(b, amax(abs(b), dim=[1], keepdim=True)), e4m3fn))"),
            2);
  // The other copy has a scale of its own, which comes from the first.
  EXPECT_EQ(passes("y = mul(x, s)\nreturn cast(y, e4m3fn), t(cast(div(x, amax(y)), e4m3fn))"), 2);
  // Rows so long have more weight gradients than registers hold.
  const Graph wide = Optimized(Parse(NormBackward(DType::kBF16, {1024, 12288}, true)));
  EXPECT_EQ(EffortOf(wide, Device::kCudaEmu, int64_t{1024} * 12288).passes, 2);
}

// The matrix that a copy and its scales stand for, less any padding, which must be zeros.
Tensor Dequantized(const Tensor& data, const Tensor& scales, bool transposed, const Ints& shape) {
  Tensor values({DType::kF64, shape});
  const int64_t columns = shape.back();
  const int64_t rows = values.numel() / columns;
  const Ints grid = scales.numel() == 1 ? Ints{1, 1} : scales.shape();
  for (int64_t i = 0; i < data.numel(); ++i) {
    int64_t row = i / data.shape()[1];
    int64_t column = i % data.shape()[1];
    if (transposed) std::swap(row, column);
    if (row < rows && column < columns) {
      const int64_t scale = row * grid[0] / rows * grid[1] + column * grid[1] / columns;
      values.SetFloat(row * columns + column, data.GetFloat(i) * scales.GetFloat(scale));
    } else if (data.GetFloat(i) != 0) {
      ADD_FAILURE() << "the padding at " << row << ", " << column << " is " << data.GetFloat(i);
      break;
    }
  }
  return values;
}

// Every `stride`th producer from `first` on, against the same graph on the reference device, and
// against the producer alone in f64.
void ExpectRightValues(Device device, size_t recipe_number, size_t first, size_t stride) {
  const CastRecipe& recipe = CastRecipes()[recipe_number];
  SCOPED_TRACE(recipe.name);
  // Past the size up to which any tasks may share a kernel.
  std::vector<Ints> shapes = {{3, 43, 134}, {67, 264}};
  if (recipe.block == 32) shapes = {{3, 32, 192}, {128, 160}};
  if (recipe.block == 128) shapes = {{2, 64, 256}, {256, 256}};
  OnePassGraph narrow;
  OnePassGraph exact;
  struct Case {
    const Producer* producer;
    DType dtype;
    std::string suffix;
  };
  std::vector<Case> cases;
  for (size_t i = first; i < Producers().size(); i += stride) {
    const Producer& producer = Producers()[i];
    const DType dtype = kDTypes[(cases.size() + recipe_number) % 3];
    const Ints& shape = shapes[(cases.size() + recipe_number / 3) % 2];
    exact.Add(producer, nullptr, DType::kF64, shape);
    cases.push_back({&producer, dtype, narrow.Add(producer, &recipe, dtype, shape)});
  }
  const Graph graph = Parse(narrow.Text());
  TensorMap inputs = RandomInputs(graph, 1);
  TensorMap exact_inputs;
  for (auto& [name, tensor] : inputs) {
    // A given scale that saturates nothing, and leaves even an L2 norm's results normal.
    if (name.starts_with("s_")) tensor.SetFloat(0, 5.5);
    exact_inputs[name] = name.starts_with("s_") ? tensor : InF64(tensor);
  }
  const TensorMap got = RunOn(device, Optimized(graph), inputs);
  ExpectClose(graph, got, RunOn(Device::kReference, graph, inputs));

  const TensorMap truth = RunOn(Device::kReference, Parse(exact.Text()), exact_inputs);
  for (const auto& [producer, dtype, suffix] : cases) {
    SCOPED_TRACE(Cat(producer->name, " of ", dtype));
    const auto result = [&, &suffix = suffix](const std::string& name) {
      return got.at(narrow.OutputOf(name + suffix));
    };
    const Tensor& y = truth.at(exact.OutputOf("y" + suffix));
    for (const auto& [name, transposed] : recipe.copies) {
      EXPECT_LE(RelativeError(
                    Dequantized(result(name), result(name + "_scale"), transposed, y.shape()), y),
                ToleranceOf(DType::kE4M3FN))
          << name;
    }
    if (producer->kind == Producer::kWithColumnSum) {
      EXPECT_LE(RelativeError(InF64(result("sum")), truth.at(exact.OutputOf("sum" + suffix))),
                ToleranceOf(dtype));
    }
  }
}

class OnePassValues : public DeviceTest {};

// The emulator compiles each kernel with the host's compiler, so its recipes share out the
// producers.
void ExpectRightValues(Device device, std::string_view recipes, size_t least_stride = 1) {
  const size_t stride = std::max<size_t>(device == Device::kCudaEmu ? 7 : 1, least_stride);
  int found = 0;
  for (size_t i = 0; i < CastRecipes().size(); ++i) {
    if (!CastRecipes()[i].name.starts_with(recipes)) continue;
    ExpectRightValues(device, i, i % stride, stride);
    ++found;
  }
  EXPECT_GT(found, 0);
}

// The shapes make one block, several, and several groups of blocks meet.
TEST_P(OnePassValues, MatchF64ForAnRmsNormsGradients) {
  for (const auto& [dtype, shape] :
       {std::pair(DType::kF32, Ints{3, 7, 1031}), std::pair(DType::kF16, Ints{99, 2056}),
        std::pair(DType::kBF16, Ints{531, 72})}) {
    const Graph graph = Optimized(Parse(NormBackward(dtype, shape, true)));
    const TensorMap inputs = RandomInputs(graph, 1);
    const TensorMap truth =
        RunOn(Device::kReference, Parse(NormBackward(DType::kF64, shape, true)), InF64(inputs));
    for (const auto& [name, tensor] : RunOn(GetParam(), graph, inputs))
      EXPECT_LE(RelativeError(InF64(tensor), truth.at(name)), ToleranceOf(dtype))
          << Cat(name, " in ", dtype);
  }
}

TEST_P(OnePassValues, MatchF64WithDelayedScaling) { ExpectRightValues(GetParam(), "delayed"); }
TEST_P(OnePassValues, MatchF64WithCurrentScaling) { ExpectRightValues(GetParam(), "current"); }
TEST_P(OnePassValues, MatchF64WithRowwiseScaling) { ExpectRightValues(GetParam(), "rowwise"); }
TEST_P(OnePassValues, MatchF64WithBlockScaling) { ExpectRightValues(GetParam(), "mx"); }
TEST_P(OnePassValues, MatchF64WithBlocksOf128) { ExpectRightValues(GetParam(), "blockwise", 9); }

// A value that waits for one maximum, and goes into another.
TEST_P(OnePassValues, MatchTheReferenceForMaximaInTurn) {
  for (const int side : {32, 128}) {
    const Graph graph = Parse(Cat("graph(x: f32[2, ", side, R"(, 100]) {
      y = div(x, amax(abs(x), dim=[1], keepdim=True))
      z = sub(add(y, x), amax(mul(y, x), dim=[1], keepdim=True))
      return z, transpose(reshape(z, [-1, 100]), 0, 1) })"));
    EXPECT_EQ(Must(DescribePlan(graph, BuiltinRules(), {.device = GetParam()})).steps.size(), 1);
    ExpectLikeReference(GetParam(), graph);
  }
}

INSTANTIATE_TEST_SUITE_P(On, OnePassValues, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
