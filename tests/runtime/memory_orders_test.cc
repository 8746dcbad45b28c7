// Values keep the order in which they lie, such as channels last, from one step to the next.
#include "runtime/src/plan/memory_orders.h"

#include <cmath>
#include <set>

#include "runtime/src/check/random.h"
#include "runtime/src/plan/lowering.h"
#include "tests/support/run_support.h"

namespace graphopt::test {
namespace {

using ::testing::IsEmpty;

// Forward and backward, with all images and weights given and wanted with their channels last.
std::string ResidualBlock(std::string_view dtype) {
  const auto image = [&](std::string_view name) {
    return Cat(name, ": ", dtype, "[2, 6, 6, 16], ");
  };
  const auto weight = [&](std::string_view name) {
    return Cat(name, ": ", dtype, "[16, 3, 3, 16], ");
  };
  return Cat("graph(", image("x_"), image("g_"), weight("w1_"), weight("w2_"),
             R"(gain: f32[16], shift: f32[16]) {
    x = permute(x_, [0, 3, 1, 2])
    g = permute(g_, [0, 3, 1, 2])
    w1 = permute(w1_, [0, 3, 1, 2])
    w2 = permute(w2_, [0, 3, 1, 2])
    a = convolution(x, w1, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    b, mean1, rstd1, _1, _2 = batch_norm(a, gain, shift, shift, gain, True)
    c = relu(b)
    d = convolution(c, w2, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    e, mean2, rstd2, _3, _4 = batch_norm(d, gain, shift, shift, gain, True)
    y = relu(add(e, x))
    ge = threshold_backward(g, y, 0)
    gd, gain2, shift2 = native_batch_norm_backward(ge, d, gain, None, None, mean2, rstd2, True, 1e-5)
    gc, gw2, _5 = convolution_backward(gd, c, w2, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False])
    gb = threshold_backward(gc, c, 0)
    ga, gain1, shift1 = native_batch_norm_backward(gb, a, gain, None, None, mean1, rstd1, True, 1e-5)
    gx, gw1, _6 = convolution_backward(ga, x, w1, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False])
    return permute(y, [0, 2, 3, 1]), permute(add(gx, ge), [0, 2, 3, 1]),
           permute(gw1, [0, 2, 3, 1]), permute(gw2, [0, 2, 3, 1]),
           gain1, shift1, gain2, shift2 })");
}

class MemoryOrders : public DeviceTest {
 protected:
  // The steps in which two accesses to large tensors go through the dims in different orders, and
  // the convolutions that are not given their images as they lie.
  static std::vector<std::string> Transposing(const Graph& graph) {
    Graph lowered = Must(Lowered(graph, BuiltinRules(), GetParam()));
    const std::unique_ptr<Backend> backend =
        GetParam() == Device::kCpu ? MakeCpuBackend(1) : cuda::MakeBackend(cuda::MakeEmulator({}));
    std::vector<std::string> found;
    const Plan plan = Must(MakePlan(lowered, *backend));
    for (const Step& step : plan.steps) {
      const auto* convolution = std::get_if<Convolution>(&step.work);
      const auto* kernel = std::get_if<Kernel>(&step.work);
      if ((convolution != nullptr && !convolution->images_channels_last) ||
          (kernel != nullptr && MixesOrders(*kernel))) {
        found.push_back(step.description);
      }
    }
    return found;
  }

  static bool MixesOrders(const Kernel& kernel) {
    std::set<Ints> orders;
    const auto note = [&](const Access& access) {
      if (access.buffer >= 0 && std::ranges::count(access.strides, 0) == 0)
        orders.insert(StorageOrder(access.strides));
    };
    for (const Instr& instr : kernel.instrs) note(instr.access);
    for (const Store& store : kernel.stores) note(store.access);
    return orders.size() > 1;
  }

  static void ExpectNoTransposes(const std::string& text) {
    SCOPED_TRACE(text);
    const Graph graph = Parse(text);
    EXPECT_THAT(Transposing(graph), IsEmpty());
    ExpectLikeReference(GetParam(), graph);
  }
};

TEST_P(MemoryOrders, KeepChannelsLastThroughAResidualBlockInTraining) {
  ExpectNoTransposes(ResidualBlock("f32"));
  const PlanSummary plan =
      Must(DescribePlan(Parse(ResidualBlock("f32")), BuiltinRules(), {.device = GetParam()}));
  for (const PlanSummary::Step& step : plan.steps) EXPECT_NE(step.kind, "copy") << step.description;
  // The CPU convolves these in f32, between casts.
  EXPECT_THAT(Transposing(Parse(ResidualBlock("bf16"))), IsEmpty());
}

TEST_P(MemoryOrders, KeepChannelsLastThroughPoolingAndItsGradients) {
  ExpectNoTransposes(R"(graph(x_: f32[2, 8, 8, 5], g_: f32[2, 4, 4, 5]) {
    x = permute(x_, [0, 3, 1, 2])
    g = permute(g_, [0, 3, 1, 2])
    y, i = max_pool2d_with_indices(x, [3, 3], [2, 2], [1, 1])
    gx = add(max_pool2d_with_indices_backward(g, x, [3, 3], [2, 2], [1, 1], [1, 1], False, i),
             avg_pool2d_backward(g, x, [4, 4], [2, 2], [1, 1], False, True, None))
    z = cat([add(y, avg_pool2d(x, [4, 4], [2, 2], [1, 1])), adaptive_avg_pool2d(x, [4, 4])], 1)
    return permute(z, [0, 2, 3, 1]), permute(gx, [0, 2, 3, 1]),
           permute(adaptive_avg_pool2d(x, [3, 3]), [0, 2, 3, 1]) })");
}

TEST_P(MemoryOrders, KeepHeadsBesideEachOtherThroughARotation) {
  const std::string text = R"(graph(q_: f32[2, 5, 3, 8], c: f32[5, 8], s: f32[5, 8]) {
    q = permute(q_, [0, 2, 1, 3])
    turned = cat([neg(slice(q, 3, 4)), slice(q, 3, 0, 4)], 3)
    return reshape(permute(add(mul(q, c), mul(turned, s)), [0, 2, 1, 3]), [2, 5, 24]) })";
  ExpectNoTransposes(text);
}

TEST_P(MemoryOrders, TransposeOnceWhereTheCallerWantsAnotherOrder) {
  const Graph graph = Parse(R"(graph(x: f32[2, 5, 5, 4], w: f32[4, 4, 3, 3]) {
    a = relu(graphopt.conv(permute(x, [0, 3, 1, 2]), w, [1, 1], [1, 1], [1, 1], 1))
    return tanh(graphopt.conv(a, w, [1, 1], [1, 1], [1, 1], 1)) })");
  EXPECT_EQ(Transposing(graph).size(), 1);
  ExpectLikeReference(GetParam(), graph);
}

// Each op takes one of the values so far, of which the inputs lie in random orders.
Graph RandomlyOrdered(int seed) {
  Random random(seed);
  Graph graph;
  const auto shuffled = [&](int rank) {
    Ints dims;
    for (int dim = 0; dim < rank; ++dim) dims.insert(dims.begin() + random.Between(0, dim), dim);
    return dims;
  };
  const auto add = [&](std::string_view op, Args args) {
    return Must(graph.Add(op, std::move(args)));
  };
  const Ints usual = random.Between(0, 1) == 0 ? Ints{0, 2, 3, 1} : shuffled(4);
  const auto order = [&] { return random.Between(0, 5) == 0 ? shuffled(4) : usual; };
  const auto input = [&](const Ints& shape) {
    const Ints dims = order();
    const TensorType type{DType::kF32, StridedView::Dense(shape).Permuted(dims).shape};
    return add("permute", {Must(graph.AddInput(Cat("x", graph.inputs().size()), type)),
                           InversePermutation(dims)});
  };
  const auto size = [&] { return random.Pick<int64_t>({1, 2, 3, 4, 6}); };
  std::vector<ValueId> values = {input({size(), size(), size(), size()})};
  for (int step = 0; step < 8; ++step) {
    const ValueId x = values[random.Between(std::max(step - 2, 0), step)];
    Ints shape = graph.type(x).shape;
    const int64_t dim = random.Between(0, 3);
    const auto made = [&]() -> ValueId {
      switch (random.Between(0, 10)) {
        case 0: return add("add", {x, input(shape)});
        case 1: shape[dim] = 1; return add("sub", {x, input(shape)});
        case 2: return add("sub", {x, add("amax", {x, Ints{dim, (dim + 2) % 4}, true})});
        case 3: return add("unsqueeze", {add("sum", {x, Ints{dim}}), random.Between(0, 3)});
        case 4: return add("cat", {std::vector{x, add("neg", {x})}, dim});
        case 5: return add("slice", {x, dim, shape[dim] / 3, shape[dim], random.Between(1, 2)});
        case 6: return add("constant_pad_nd", {x, Ints{1, 0, 2, 1}, 3.0});
        case 7: return add("max_pool2d", {x, Ints{2, 3}, Ints{1, 2}, Ints{1, 1}});
        case 8: return add("reflection_pad2d", {x, Ints{shape[3] / 2, 0, 0, shape[2] / 2}});
        case 9: return add("reshape", {x, StridedView::Dense(shape).Permuted(shuffled(4)).shape});
        default:
          return add("graphopt.conv",
                     {x, input({size(), shape[1], 1, 2}), Ints{1, 1}, Ints{0, 1}, Ints{1, 1}, 1});
      }
    };
    values.push_back(made());
    if (step == 7 || random.Between(0, 3) == 0)
      graph.AddOutput({add("permute", {values.back(), order()})});
  }
  return graph;
}

// On whole numbers, whose sums are exact in any order.
TEST(MemoryOrdersPass, KeepsTheMeaningOfRandomGraphs) {
  int changed = 0;
  const int seeds = NumSeeds(100);
  for (int seed = 0; seed < seeds; ++seed) {
    const Graph graph = RandomlyOrdered(seed);
    SCOPED_TRACE(PrintGraph(graph));
    TensorMap inputs = RandomInputs(graph, seed);
    for (auto& [name, tensor] : inputs) {
      for (int64_t i = 0; i < tensor.numel(); ++i)
        tensor.SetFloat(i, std::round(tensor.GetFloat(i)));
    }
    Graph lowered = Must(Lowered(graph, BuiltinRules(), Device::kCpu));
    const std::string before = PrintGraph(lowered);
    Must(CarryMemoryOrders(lowered, false));
    Must(Verify(lowered));
    changed += PrintGraph(lowered) != before ? 1 : 0;
    const TensorMap got = RunOn(Device::kCpu, graph, inputs);
    for (const auto& [name, want] : RunOn(Device::kReference, graph, inputs))
      ASSERT_EQ(RelativeError(got.at(name), want), 0) << name;
  }
  EXPECT_GT(changed, seeds / 2);
}

INSTANTIATE_TEST_SUITE_P(On, MemoryOrders, EveryBackend(), DeviceName);

}  // namespace
}  // namespace graphopt::test
