// What PyTorch refuses of indexing, windows and resampling. The fixtures hold what it accepts.
#include <array>

#include "tests/support.h"

namespace graphopt::test {
namespace {

class Indices : public DeviceTest {};

Tensor Vector(const Ints& items) {
  Tensor tensor({DType::kI64, {std::ssize(items)}});
  for (int64_t i = 0; i < tensor.numel(); ++i) tensor.SetInt(i, items[i]);
  return tensor;
}

Executable Compiled(Device device, std::string_view call) {
  const Graph graph = Parse(Cat("graph(i: i64[2]) {\n x = reshape(arange(0.0, 6.0), [3, 2])\n",
                                " v = slice(x, 0, 0, 2)\n return ", call, "\n}"));
  return Must(Executable::Compile(graph, BuiltinRules(), {.device = device}));
}

std::string Outcome(Executable& executable, const Ints& indices) {
  return Message(executable.Run({{"i", Vector(indices)}}));
}

TEST_P(Indices, OutOfRangeFailTheRun) {
  struct Case {
    const char* call;
    int64_t lowest;
    int64_t highest;
  };
  for (const auto& [call, lowest, highest] : std::to_array<Case>({
           {"embedding(x, i)", 0, 2},
           {"index(x, [i], [1])", -2, 1},
           {"gather(x, 0, reshape(i, [1, 2]))", 0, 2},
           {"take(x, i)", -6, 5},
           {"one_hot(i, 4)", 0, 3},
           {"index_put(x, [i], v, True)", -3, 2},
           {"index_add(x, 0, i, v)", 0, 2},
           {"index_fill(x, 0, i, 1)", -3, 2},
           {"scatter(x, 1, reshape(i, [2, 1]), v)", 0, 1},
           {"embedding_dense_backward(v, i, 5, -1, False)", 0, 4},
       })) {
    SCOPED_TRACE(call);
    Executable executable = Compiled(GetParam(), call);
    for (const int64_t index : {lowest - 1, highest + 1, INT64_MIN, INT64_MAX}) {
      EXPECT_THAT(Outcome(executable, {0, index}), HasSubstr("an index is out of range")) << index;
    }
    EXPECT_EQ(Outcome(executable, {lowest, highest}), "no error");
  }
}

TEST_P(Indices, ThatDoNotAddUpFailTheRun) {
  struct Case {
    const char* call;
    Ints right;
    Ints wrong;
    const char* message;
  };
  for (const auto& [call, right, wrong, message] : std::to_array<Case>({
           {"masked_scatter(x, gt(i, 0), v)", {1, 0}, {1, 1}, "more elements than the source"},
           {"index_put(x, [gt(i, 0)], x, False, [1])", {1, 1}, {1, 0}, "differ in number"},
           {"repeat_interleave.Tensor(i, 3)", {1, 2}, {-1, 4}, "do not make output_size"},
       })) {
    Executable executable = Compiled(GetParam(), call);
    EXPECT_THAT(Outcome(executable, wrong), HasSubstr(message));
    EXPECT_EQ(Outcome(executable, right), "no error") << call;
  }
}

INSTANTIATE_TEST_SUITE_P(On, Indices,
                         ::testing::Values(Device::kReference, Device::kCpu, Device::kCudaEmu,
                                           Device::kCuda),
                         DeviceName);

TEST(IndexOps, RefuseBadArgumentsOnLoading) {
  using Case = std::pair<const char*, const char*>;
  for (const auto& [call, message] : std::to_array<Case>({
           {"index(x, [i, i], [1, 1])", "cannot index the dims [1, 1]"},
           {"index(x, [gt(i, 0)])", "depend on the data"},
           {"gather(x, 0, i)", "do not fit"},
           {"index_select(x, 0, x)", "expected indices of i64 or i32"},
           {"conv2d(x, x, groups=2)", "in 2 groups does not fit"},
           {"conv2d.padding(x, x, stride=[2], padding='same')", "'same' with stride 1"},
           {"conv_transpose2d(x, reshape(x, [2, 1, 4, 4]), output_padding=[1])", "less than the"},
           {"max_pool2d(x, [5])", "does not fit in shape"},
           {"max_pool2d(x, [2], [0])", "for the stride"},
           {"avg_pool2d(x, [2], padding=[2])", "above half of the kernel"},
           {"constant_pad_nd(x, [-5, 2])", "cannot crop"},
           {"reflection_pad2d(x, [4, 0, 0, 0])", "too large"},
           {"upsample_nearest2d(x, [0, 2])", "is empty"},
           {"repeat(x, [1, 1, 4611686018427387904, 4])", "above the limit"},
           {"slice_backward(x, [1, 2, 4, 4], 2, 0, 3, 1)", "for the gradient"},
       })) {
    const std::string text = Cat("graph(x: f32[1, 2, 4, 4], i: i64[2]) { return ", call, " }");
    EXPECT_THAT(Message(ParseGraph(text)), HasSubstr(message)) << call;
  }
}

TEST(Convolutions, HaveOneSpellingForASymbolicBatch) {
  EXPECT_EQ(Rewritten(R"(
    symbol batch in [1, 8] = 4
    graph(x: f32[batch, 2, 5, 5], w: f32[2, 2, 3, 3]) {
      a = conv2d.padding(x, w, padding="same", dilation=[2])
      b = conv_transpose2d(a, w, stride=[2], output_padding=[1, 0])
      return b
    })"),
            Lines(R"(
      a = convolution(x, w, None, [1, 1], [2, 2], [2, 2], transposed=False, output_padding=[0, 0], groups=1)
      b = convolution(a, w, None, [2, 2], [0, 0], [1, 1], transposed=True, output_padding=[1, 0], groups=1)
      return b)"));
}

}  // namespace
}  // namespace graphopt::test
