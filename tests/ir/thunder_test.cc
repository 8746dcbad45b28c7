// Reading Thunder's traces. torch_cases_test.cc runs the fixtures against PyTorch's results.
#include <regex>

#include "ir/internal/support/file.h"
#include "ir/src/formats/thunder/trace.h"
#include "runtime/src/check/random.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::StartsWith;

// A function of x: f32[2, 3] and n: i64[2], whose statements start at line 4.
std::string Trace(std::string_view statements) {
  return Cat("def computation(x, n):\n  # x: \"cpu f32[2, 3]\"\n  # n: \"cpu i64[2]\"", statements);
}

Graph Read(std::string_view text) { return Must(ParseTrace(text, "t.trace")); }
std::string Refusal(std::string_view text) { return Message(ParseTrace(text, "t.trace")); }

std::string Fixture(std::string_view name) {
  return Must(ReadFile(Fixtures() / "cases" / name / "model.trace"));
}

// The elements of each result of a Trace(), for x = 1 ... 6 and n = -7, 7.
std::vector<std::vector<double>> Results(std::string_view statements) {
  const TensorMap inputs = {{"x", Tensor({DType::kF32, {2, 3}}, {1, 2, 3, 4, 5, 6})},
                            {"n", Tensor({DType::kI64, {2}}, {-7, 7})}};
  std::vector<std::vector<double>> results;
  for (const auto& [name, tensor] : RunOn(Device::kReference, Read(Trace(statements)), inputs)) {
    std::vector<double>& elements = results.emplace_back();
    for (int64_t i = 0; i < tensor.numel(); ++i) elements.push_back(tensor.GetFloat(i));
  }
  return results;
}

constexpr std::string_view kFp8Step = R"(@torch.no_grad()
@no_autocast
def computation(x, w, s):
  # x: "cuda:0 f32[16, 16]"
  # w: "cuda:0 f8_e4m3fn[16, 16]"
  # s: "cuda:0 f32[]"
  [q] = nvFusion0(x, s)
    # t0 = prims.broadcast_in_dim(s, (16, 16), ())  # t0: "cuda:0 f32[16, 16]"
    # t1 = prims.mul(x, t0)  # t1: "cuda:0 f32[16, 16]"
    # t2 = prims.ne(t1, t1)  # t2: "cuda:0 b8[16, 16]"
    # t3 = prims.lt(t1, 448.0)  # t3: "cuda:0 b8[16, 16]"
    # t4 = prims.where(t3, t1, 448.0)  # t4: "cuda:0 f32[16, 16]"
    # t5 = prims.where(t2, t1, t4)  # t5: "cuda:0 f32[16, 16]"
    # q = prims.convert_element_type(t5, dtypes.float8_e4m3fn)  # q: "cuda:0 f8_e4m3fn[16, 16]"

  # linear.py:7: 	    return cast(x)
  a = Float8Tensor(q, s, torch.float32, Config(fast=Flags(on=True)), _Role_5, None)  # a: "cuda:0 f32[16, 16]"
  b = unflatten_tensor_subclass(_Meta_4, {'_scale': s, '_data': w}, {'_orig_dtype': torch.float32})
  y = torch._scaled_mm(q, w, s, s, None, None, torch.float32, True)  # y: "cuda:0 f32[16, 16]"
  return {'output': y, 'flat_args': [x, w, s], 'flat_output': (y,)}, ((a, b), (0.5,))

def backward_fn(saved_for_backward, cotangents):
  C0, \
  C1, \
  = saved_for_backward
  clear_mutable_collection(saved_for_backward)
  del saved_for_backward
  g, = cotangents
  u, v, = C0
  f0, = C1
  (t6, t7) = flatten_tensor_subclass(u)
  (t8, _) = flatten_tensor_subclass(v)
  t9 = torch._scaled_mm(t8, t6, t7, t7, out_dtype=torch.float32)
  t10 = torch.add(t9, g, alpha=f0)
  return (None, t10, None)
)";

TEST(Thunder, JoinsTheBackwardAndDissolvesSubclasses) {
  Graph graph = Read(kFp8Step);
  Must(Optimize(graph, BuiltinRules()));
  EXPECT_EQ(Body(graph), Lines(R"(
    q = graphopt.quantize(x, s, dtype=e4m3fn, max=448.0)
    y = _scaled_mm(q, w, s, s, out_dtype=f32, use_fast_accum=True)
    t9 = _scaled_mm(w, q, s, s, out_dtype=f32)
    t10 = add(t9, tangent_0, alpha=0.5)
    return y, None, t10, None)"));
}

TEST(Thunder, RecordsTheLineOfEachNode) {
  const Graph graph = Read(kFp8Step);
  EXPECT_EQ(graph.origin(graph.first()).source, "t.trace:8");
  EXPECT_EQ(graph.origin(graph.last()).source, "t.trace:34");
}

TEST(Thunder, GivesOneGraphHoweverItIsPasted) {
  for (const std::string& clean : {std::string(kFp8Step), Fixture("thunder_convolution")}) {
    const auto each = [&](const char* pattern, const char* replacement) {
      return std::regex_replace(clean, std::regex(pattern), replacement);
    };
    const std::string expected = PrintGraph(Read(clean), {.origins = false});
    for (const std::string& pasted :
         {each(" +", " "), each("\n +", "\n"), each("  ", "\t"), each(" ", "\xC2\xA0"),
          each("\n", "\r\n"), each("\n", "\r"), each("\n", "  \n\n"), each("\n", "\n> "),
          each("\"(.*)\"", "“$1”"), "\xEF\xBB\xBF" + clean, clean.substr(0, clean.size() - 1),
          clean.substr(0, clean.size() - 1) + "```",
          Cat("It's slow (why?):\n```python\ndef model(x):\n  return x\n```\n```\n", clean,
              "```\nreturn it to me, please")}) {
      EXPECT_EQ(PrintGraph(Read(pasted), {.origins = false}), expected) << pasted;
    }
  }
}

TEST(Thunder, TakesTheOutermostSymbolThatItKnows) {
  EXPECT_EQ(Body(Read(Trace(R"(
[c] = TorchCompile0(x)
# b = ltorch.mystery(x)
# a = ltorch.relu(x, False)
# p = prims.gt(x, 0.0)
# a = prims.where(p, x, 0.0)
# b = prims.exp(a)
# c = ltorch.square(b)
# c = prims.mul(b, b)
return c)"))),
            Lines("a = relu(x)\nb = exp(a)\nc = square(b)\nreturn c"));
}

TEST(Thunder, WritesOnceWhereABodyEndsInTheWrite) {
  EXPECT_THAT(Results(R"(
[b] = TorchCompile0(n)
# _ = ltorch.add_(n, 1)
# a = prims.add(n, 1)
# _ = prims.copy_(a, n)
# b = prims.neg(n)
return b)"),
              ElementsAre(ElementsAre(-6, 8), ElementsAre(6, -8)));
}

TEST(Thunder, WritesThroughViewsButNotThroughCopies) {
  EXPECT_THAT(Results(R"(
    a = Tensor.view(x, 3, 2)
    b = copy_with_setitem_impl(a, (slice(1, None, None), 0), 0.0)
    c = copy_(b, a, grad_enabled=True)
    d = torch.reshape(torch.t(x), (6,))
    e = ltorch.neg_(d)
    return d)"),
              ElementsAre(ElementsAre(1, 2, 0, 4, 0, 6), ElementsAre(-1, -4, -2, 0, 0, -6)));
}

TEST(Thunder, GivesPrimsTheirOwnMeanings) {
  EXPECT_THAT(
      Results(R"(
    a = prims.div(n, 2)  # a: "cpu i64[2]"
    b = prims.broadcast_in_dim(n, (2, 2), (0,))
    c = prims.pad(x, 9.0, [(0, -1, 0), (1, 0, 1)])
    i = prims.iota(2, start=2, step=-2, device=devices.Device("cpu"), dtype=dtypes.int64)
    d = prims.take(x, i, 1)
    e = prims.var(x, (1,), correction=1)
    f = prims.sum(prims.convert_element_type(n, dtypes.int32), (0,))  # f: "cpu i32[]"
    return (a, b, c, d, e, f))"),
      ElementsAre(ElementsAre(-3, 3), ElementsAre(-7, -7, 7, 7), ElementsAre(9, 1, 9, 2, 9, 3),
                  ElementsAre(3, 1, 6, 4), ElementsAre(1, 1), ElementsAre(0)));
}

TEST(Thunder, TakesArgumentsAsPythonOrdersThem) {
  EXPECT_EQ(Body(Read(Trace(R"(
    a = torch.nn.functional.elu(x, 2.0, False)
    (b, _) = torch.max(a, 1)
    c = torch.max(input=a, other=x)
    d = torch.nn.functional.embedding(n, c, None, None, 2.0, False, False)
    return (b, d))"))),
            Lines(R"(
    a = elu(x, alpha=2.0)
    b, max = max.dim(a, 1)
    c = maximum(a, x)
    d = embedding(c, n)
    return b, d)"));
}

TEST(Thunder, KeepsNumbersAsNumbers) {
  EXPECT_EQ(Body(Read(Trace(R"(
    (_, i0) = prims.shape(x)
    _ = ltorch.dim(x)
    i1 = prims.sub(i0, 1)  # i1: "int 2"
    f0 = operator.neg(0.5)  # f0: "float -0.5"
    a = torch.add(x, i1, alpha=f0)
    return a)"))),
            Lines("a = add(x, 2, alpha=-0.5)\nreturn a"));
}

TEST(Thunder, RunsTheAttentionOfTheGpuExecutorsOnce) {
  Graph graph = Read(R"(def computation(q):
    # q: "cuda:0 f32[1, 2, 4, 8]"
    (y, stats, seed, offset) = cudnn_sdpa_fwd(q, q, q, None, 0.0, True, scale=0.5)
    return y, (q, y, stats, seed, offset)
    def backward_fn(saved_for_backward, cotangents):
    q, y, stats, seed, offset, = saved_for_backward
    # stats: "cuda:0 f32[1, 2, 4, 1]"
    g, = cotangents
    (a, b, c) = cudnn_sdpa_bwd(g, q, q, q, None, 0.0, True, y, stats, seed, offset, scale=0.5, cat_grad_qkv=False)
    return (a, b, c))");
  Must(Optimize(graph, BuiltinRules()));
  ASSERT_EQ(graph.num_nodes(), 2);
  EXPECT_THAT(graph.args(graph.last()),
              ElementsAre(graph.inputs()[1].value, ::testing::_, ::testing::_, ::testing::_,
                          graph.result(graph.first(), 0), graph.result(graph.first(), 1), 0.0, true,
                          Arg(), 0.5));
}

TEST(Thunder, TakesMissingTypesFromTheInputs) {
  constexpr std::string_view kUntyped = R"(def augmented_forward_fn(*args):
    t0, = args
    t1 = torch.neg(t0)
    return t1)";
  EXPECT_EQ(Refusal(kUntyped),
            "t.trace:2: the trace gives no type for the input 't0'; pass a tensor of that name "
            "with --inputs");
  const TensorType type{DType::kF16, {5}};
  const Graph graph = Must(ParseTrace(kUntyped, "t.trace", {.inputs = {{"t0", Tensor(type)}}}));
  EXPECT_EQ(graph.type(graph.outputs()[0].arg.value()), type);
}

TEST(Thunder, NamesAllUnknownSymbolsWhenItIsRun) {
  const Graph graph = Read(Trace(R"(
    a = acme_mix(x, 3)  # a: "cpu f32[4]"
    b = torch.nn.functional.embedding(n, x, None, 2.5)  # b: "cpu f32[2, 3]"
    return (a, b))"));
  EXPECT_THAT(Message(Executable::Compile(graph, BuiltinRules(), {.device = Device::kReference})),
              AllOf(HasSubstr("acme_mix"), HasSubstr("torch.nn.functional.embedding")));
}

TEST(Thunder, SaysWhatIsWrongAndWhere) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\na = torch.neg(x)  # a: \"cpu f16[2, 3]\"\nreturn a",
       "t.trace:4: torch.neg: 'a' is recorded as f16[2, 3] but is f32[2, 3]"},
      {"\na = torch.neg(y)\nreturn a", "t.trace:4: torch.neg: 'y' is used before it is computed"},
      {"\n[a] = nvFusion0(x)\nreturn a",
       "t.trace:4: nvFusion0: unknown op, and the trace has neither a body in comments beneath it "
       "nor a type for 'a'"},
      {"\n[a] = nvFusion0(x)\n# b = prims.neg(x)\n# ...\nreturn a",
       "t.trace:4: nvFusion0: the comments beneath it do not compute 'a'"},
      {"\n[a] = nvFusion0(x)\n# a = prims.neg(x)\n# prims.copy_(a, \nreturn a",
       "t.trace:6: expected a name, a constant or a bracket, found the end of the line"},
      {"\n(a, b) = torch.split(x, 1, 1)\nreturn a",
       "t.trace:4: torch.split: expected 2 values to unpack, found a sequence of 3"},
      {"\na = torch.neg(x)  # a: \"cpu c64[2, 3]\"\nreturn a",
       "t.trace:4: torch.neg: the dtype 'c64' is not supported"},
      {"\na = torch.neg(x)\n```", "t.trace:1: 'computation' is cut short: it has no 'return'"},
      {"\nreturn x\n" + Trace("\nreturn n"),
       "t.trace:5: a second forward trace follows that at line 1; keep only one of them"},
      {"\nreturn x\ndef backward_fn(saved_for_backward, cotangents):\nreturn ()",
       "t.trace:4: 'computation' saves nothing for the backward at line 5"},
      {"\nreturn " + std::string(100000, '-') + "x", "t.trace:4: an expression is nested deeper"},
  };
  for (const auto& [statements, message] : cases) {
    EXPECT_THAT(Refusal(Trace(statements)), StartsWith(message));
  }
  EXPECT_THAT(Refusal("def f(x):\n  return x"), StartsWith("t.trace: expected a Thunder trace"));
}

TEST(Thunder, RefusesDamagedTracesOrGivesAValidGraph) {
  const std::vector<std::string> words = {"None", "()",  "[]",  "-1", "0",    "9223372036854775807",
                                          "1.5",  "...", "'a'", "_",  "(0,)", "{}"};
  const std::regex token(R"([\w.]+|\([^()]*\))");
  Random random(1);
  int refused = 0;
  for (const std::string& clean :
       {std::string(kFp8Step), Fixture("thunder_attention"), Fixture("thunder_embedding_loss")}) {
    const std::vector<std::smatch> tokens(std::sregex_iterator(clean.begin(), clean.end(), token),
                                          {});
    for (int i = 0; i < 200; ++i) {
      const std::smatch& hit = random.Pick(tokens);
      const std::string other = i % 2 == 0 ? random.Pick(words) : random.Pick(tokens).str();
      const std::string text =
          i % 10 == 0 ? clean.substr(0, hit.position())
                      : std::string(clean).replace(hit.position(), hit.length(), other);
      const absl::StatusOr<Graph> graph = ParseTrace(text, "t.trace");
      if (graph.ok()) {
        EXPECT_EQ(Message(Verify(*graph)), "no error") << text;
      } else {
        EXPECT_THAT(Message(graph), StartsWith("t.trace:")) << text;
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace graphopt::test
