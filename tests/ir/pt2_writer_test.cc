// What PyTorch makes of these files is checked by tests/conformance/check_write_back.py.
#include <algorithm>
#include <regex>

#include "graphopt/ir/sizes.h"
#include "graphopt/patterns/fused_ops.h"
#include "graphopt/runtime/verify.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/support/file.h"
#include "ir/internal/support/json.h"
#include "ir/src/support/zip.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

Bytes Encoded(const Graph& graph) {
  std::string file;
  for (const Bytes& piece : Must(EncodePt2(graph))) file += piece.view();
  return file;
}

Graph Reloaded(const Graph& graph) { return Must(DecodePt2(Encoded(graph), graph.shared_ops())); }

// A call a line, with its tensor arguments, and then each output with its kind.
std::string Calls(std::string_view text) {
  const Bytes json =
      Must(Must(ZipArchive::Open(Encoded(Parse(text)))).Read("model/models/model.json"));
  JsonDocument document;
  const Json module = Must(ParseJson(json.view(), document))["graph_module"];
  std::string lines;
  for (const Json& node : Must(module["graph"]["nodes"].Items())) {
    std::vector<std::string_view> tensors;
    for (const Json& input : Must(node["inputs"].Items())) {
      if (const Json tensor = input["arg"]["as_tensor"])
        tensors.push_back(Must(tensor["name"].String()));
    }
    std::string_view target = Must(node["target"].String());
    for (const std::string_view prefix : {"torch.ops.", "aten."})
      target.remove_prefix(target.starts_with(prefix) ? prefix.size() : 0);
    Append(lines, Must(node["name"].String()), " = ", target, "(", Join(tensors), ")\n");
  }
  const std::vector<Json> specs = Must(module["signature"]["output_specs"].Items());
  const std::vector<Json> outputs = Must(module["graph"]["outputs"].Items());
  for (size_t i = 0; i < specs.size(); ++i) {
    Append(lines, Must(specs[i].Choice()).key(), " ",
           outputs[i]["as_tensor"]["name"].String().value_or("-"), "\n");
  }
  return Lines(lines);
}

void ExpectSameResults(const Graph& graph, const TensorMap& inputs) {
  ExpectClose(graph, RunOn(Device::kReference, Reloaded(graph), inputs),
              RunOn(Device::kReference, graph, inputs));
}

void ExpectSameResults(std::string_view text) {
  const Graph graph = Parse(text);
  ExpectSameResults(graph, RandomInputs(graph, 1));
}

using WrittenCase = PathTest;

TEST_P(WrittenCase, ComesBackWithItsResultsAndConvention) {
  const std::filesystem::path& folder = GetParam();
  Graph graph = LoadCase(folder);
  Must(Optimize(graph, BuiltinRules()));
  Must(LowerFusedOps(graph, BuiltinRules()));
  ExpectSameResults(graph, Must(LoadTensors(folder / "inputs.safetensors")));
  const Convention before = Must(ConventionOf(graph));
  const Convention after = Must(ConventionOf(Reloaded(graph)));
  EXPECT_EQ(after.in_spec, before.in_spec);
  EXPECT_EQ(after.out_spec, before.out_spec);
  EXPECT_TRUE(before.flat || after.forward_arg_names == before.forward_arg_names);
}

INSTANTIATE_TEST_SUITE_P(, WrittenCase, ::testing::ValuesIn(Cases()), PathName);

TEST(Pt2Writer, PicksTheOverloadThatTakesTheArguments) {
  EXPECT_EQ(Calls(R"(graph(x: f32[3], m: bool[3]) {
    a = pow(2, x)
    b = clamp(a, min=0, max=x)
    c = lt(b, 1)
    d = where(c, b, 0)
    return d
  })"),
            Lines(R"(
    a = pow.Scalar(x)
    full = full.default()
    b = clamp.Tensor(a, full, x)
    c = lt.Scalar(b)
    full_1 = full.default()
    d = where.self(c, b, full_1)
    user_output d)"));
}

TEST(Pt2Writer, GivesScaledMmItsLayoutsWithoutNeedlessCopies) {
  EXPECT_EQ(Calls(R"(graph(w: e4m3fn[1, 2] = parameter("w"), x: e4m3fn[2, 2], s: f32[]) {
    y = _scaled_mm(t(x), t(w), s, s, out_dtype=f32)
    z = _scaled_mm(w, x, s, s, out_dtype=f32)
    again = _scaled_mm(w, x, s, s, out_dtype=f16)
    return y, z, again
  }
  data w "AAA=")"),
            Lines(R"(
    permute = permute.default(x)
    permute_1 = permute.default(w)
    contiguous = contiguous.default(permute)
    y = _scaled_mm.default(contiguous, permute_1, s, s)
    permute_2 = permute.default(x)
    contiguous_1 = contiguous.default(permute_2)
    permute_3 = permute.default(contiguous_1)
    z = _scaled_mm.default(w, permute_3, s, s)
    again = _scaled_mm.default(w, permute_3, s, s)
    user_output y
    user_output z
    user_output again)"));
}

TEST(Pt2Writer, CopiesOnlyTheOutputsThatWouldShareMemory) {
  EXPECT_EQ(Calls("graph(x: f32[3]) { y = neg(x) return y, y, x }"), Lines(R"(
    y = neg.default(x)
    clone = clone.default(y)
    clone_1 = clone.default(x)
    user_output y
    user_output clone
    user_output clone_1)"));
  EXPECT_EQ(Calls(R"(graph(x: f32[3]) { y = neg(x) return y, y, x }
    metadata "torch.output.1.shares_output" "0"
    metadata "torch.output.2.shares_input" "x")"),
            Lines(R"(
    y = neg.default(x)
    user_output y
    user_output y
    user_output x)"));
}

TEST(Pt2Writer, ReadsOldValuesBeforeAnyWrite) {
  EXPECT_EQ(Calls("graph(x: i32[3], y: i32[3]) { write x = y write y = x return y }"), Lines(R"(
    clone = clone.default(y)
    clone_1 = clone.default(x)
    clone_2 = clone.default(y)
    alias = alias.default(clone)
    alias_1 = alias.default(clone_1)
    user_input_mutation alias
    user_input_mutation alias_1
    user_output clone_2)"));
}

TEST(Pt2Writer, WritesAParameterOutOfAutogradsSight) {
  EXPECT_EQ(Calls(R"(graph(w: f32[] = parameter("w")) { y = neg(w) write w = y return None }
    data w "AAAAAA==")"),
            Lines(R"(
    y = neg.default(w)
    detach = detach.default(y)
    detach_1 = detach.default(w)
    copy_ = copy_.default(detach_1, detach)
    user_output -)"));
}

TEST(Pt2Writer, RestoresTheStridesOfOutputs) {
  constexpr std::string_view kGraph = R"(graph(x: f32[2, 3] strides [1, 2], row: f32[3]) {
    return exp(x), neg(x) strides [1, 2], abs(x) strides [8, 2], expand(row, [2, 3]) strides [0, 1]
  })";
  std::vector<Ints> strides;
  for (const Output& output : Reloaded(Parse(kGraph)).outputs()) strides.push_back(output.strides);
  EXPECT_EQ(strides, (std::vector<Ints>{{}, {1, 2}, {8, 2}, {0, 1}}));
  ExpectSameResults(kGraph);
}

TEST(Pt2Writer, IndexesByStridesInRowMajorOrder) {
  ExpectSameResults(R"(graph(x: f32[4, 6] strides [1, 4], y: f32[2, 2]) {
    lower = slice(neg(x), 0, 1)
    return as_strided(x, [2, 2], [7, 2], 3), as_strided(lower, [3], [5], 1),
           as_strided_scatter(lower, y, [2, 2], [7, 2], 3), view(x, [24])
  })");
}

TEST(Pt2Writer, SpellsEveryFormOfBatchNorm) {
  ExpectSameResults(R"(graph(x: bf16[4, 3], w: f32[3], mean: f32[3], v: f32[3]) {
    a, a1, a2 = batch_norm(x, w)
    b, b1, b2, b3, b4 = batch_norm(x, w, w, mean, abs(v))
    c, c1, c2, c3, c4 = batch_norm(x, None, w, mean, abs(v), training=False)
    return a, a1, a2, b, b1, b2, b3, b4, c, c1, c2, c3, c4
  })");
}

TEST(Pt2Writer, SpellsGemmAsAMatmul) {
  ExpectSameResults(R"(graph(a: e4m3fn[2, 3], b: e5m2[3, 2], s: f32[], h: bf16[2, 3, 3]) {
    return graphopt.gemm(a, b, bf16, s, s), graphopt.gemm(a, b, f32), graphopt.gemm(h, h, f32)
  })");
}

TEST(Pt2Writer, SpellsAGemmsScalesAndEpilogue) {
  ExpectSameResults(R"(graph(a: e4m3fn[3, 64], b: e5m2[64, 16], s: f32[], v: f32[1, 16], c: f32[16],
                             e: u8[3, 2], f: u8[2, 16], x: f32[2, 3, 4], y: f32[2, 4, 16], z: f32[2, 3, 16]) {
    return graphopt.gemm(a, b, f32, s, v, alpha=0.5, bias=c, activation='relu'),
           graphopt.gemm(a, b, f32, bitcast(add(bitwise_and(e, 3), 125), e8m0),
                         bitcast(add(bitwise_and(f, 3), 125), e8m0), bias=c),
           graphopt.gemm(x, y, f32, alpha=-2, bias=c, addend=z, activation='gelu_tanh'),
           graphopt.gemm(x, y, f32, alpha=3)
  })");
}

TEST(Pt2Writer, CallsScaledMmOnlyAsCudaTakesIt) {
  const auto calls = [](std::string_view b, std::string_view result) {
    return Calls(Cat("graph(a: e5m2[3, 16], b: ", b, ", s: f32[], c: bf16[16]) {",
                     "return graphopt.gemm(a, b, ", result, ", s, s, bias=c) }"));
  };
  EXPECT_THAT(calls("e4m3fn[16, 16]", "bf16"), ::testing::Not(HasSubstr("add.")));
  EXPECT_THAT(calls("e4m3fn[16, 16]", "f32"), ::testing::ContainsRegex("_scaled_mm.*add[.]"));
  EXPECT_THAT(calls("e5m2[16, 16]", "bf16"), ::testing::Not(HasSubstr("_scaled_mm")));
}

TEST(Pt2Writer, KeepsTheTraitsOfWeights) {
  const Graph graph = Reloaded(Parse(R"(graph(
      a: bf16[2, 2] strides [1, 2] = parameter("a"), b: bf16[2, 2] strides [1, 2] = parameter("b"),
      c: bf16[2, 2] = buffer("c", persistent=False), n = 3, x: bf16[2, 2]) {
    return add(a, x)
  }
  metadata "torch.device" "cuda:1"
  metadata "torch.input.x.device" "cpu"
  metadata "torch.input.b.tied_to" "a"
  metadata "torch.input.a.requires_grad" "false"
  data a "gD8AQEBAgEA="
  data b "gD8AQEBAgEA="
  data c "gD8AQEBAgEA=")"));
  EXPECT_THAT(PrintGraph(graph, {.stored = true}),
              ::testing::AllOf(HasSubstr(R"(c: bf16[2, 2] = buffer("c", persistent=False))"),
                               HasSubstr("n = 3"), HasSubstr(R"(data a "gD8AQEBAgEA=")")));
  EXPECT_EQ(graph.inputs()[0].strides, (Ints{1, 2}));
  const Convention convention = Must(ConventionOf(graph));
  EXPECT_EQ(convention.device, "cuda:1");
  EXPECT_EQ(convention.inputs[4].device, "cpu");
  EXPECT_EQ(convention.inputs[1].tied_to, 0);
  EXPECT_EQ(convention.inputs[2].tied_to, 2);
  EXPECT_FALSE(convention.inputs[0].requires_grad);
  EXPECT_TRUE(convention.inputs[1].requires_grad);
}

TEST(Pt2Writer, SharesTheBytesOfWeights) {
  const Graph graph = Parse(R"(graph(w: bf16[2] = parameter("w")) { return neg(w) }
    data w "gD8AwA==")");
  const void* const weight = graph.inputs()[0].data.data();
  EXPECT_TRUE(std::ranges::any_of(Must(EncodePt2(graph)),
                                  [&](const Bytes& piece) { return piece.data() == weight; }));
}

TEST(Pt2Writer, GivesEveryValueANameThatPythonTakes) {
  EXPECT_EQ(Calls("graph(`a.b`: i32[], a_b: i32[], lambda: i32[]) { torch = add(a_b, lambda) "
                  "return torch }"),
            Lines(R"(
    torch_1 = add.Tensor(a_b_1, lambda_1)
    user_output torch_1)"));
}

TEST(Pt2Writer, ComputesSymbolicSizesFromTheInputs) {
  constexpr std::string_view kGraph = R"(symbol n in [2, 9] = 4
  graph(x: f32[2*n + 1]) {
    _assert_scalar(lt(n, 7), "too long")
    cut: f32[2*n] = slice(x, 0, 1)
    y = reshape(cut, [n, 2])
    return neg(y), n
  })";
  const Graph graph = Reloaded(Parse(kGraph));
  EXPECT_EQ(SymbolsOf(graph), (std::vector<Symbol>{{"s_n", 0, 9, 4}}));
  const Graph at_six = Must(Specialize(graph, {{"s_n", 6}}));
  EXPECT_EQ(at_six.type(at_six.outputs()[0].arg.value()).shape, (Ints{6, 2}));
  EXPECT_EQ(at_six.outputs()[1].arg, 6);
  EXPECT_THAT(Message(Specialize(graph, {{"s_n", 7}})), HasSubstr("too long"));
  EXPECT_THAT(Calls(kGraph), HasSubstr(Lines(R"(
    size = sym_size.int(x)
    size_1 = _operator.sub()
    size_2 = _operator.floordiv())")));
}

// A graph in which BUMP(v) stands for an unknown op that gives only the new version of v.
std::string WithBump(const std::string& text) {
  const std::string call =
      R"(graphopt.opaque("acme.bump.default", [$1], '{"inputs": [{"name": "x", )"
      R"("arg": {"as_tensor": {"name": "%0"}}}], "outputs": []}', [], [1]))";
  return std::regex_replace(text, std::regex(R"(BUMP\((\w+)\))"), call);
}

TEST(Pt2Writer, LetsAnUnknownOpWriteOnlyWhatNothingElseNeeds) {
  EXPECT_EQ(Calls(WithBump(R"(graph(x: i32[3], y: i32[3]) {
    a = neg(x)
    b = abs(x)
    part = slice(b, 0, 1)
    a1: i32[3] = BUMP(a)
    b1: i32[3] = BUMP(b)
    x1: i32[3] = BUMP(x)
    y1: i32[3] = BUMP(y)
    write y = y1
    return a1, b1, part, x1
  })")),
            Lines(R"(
    a = neg.default(x)
    b = abs.default(x)
    part = slice.Tensor(b)
    bump = acme.bump.default(a)
    clone = clone.default(b)
    bump_1 = acme.bump.default(clone)
    clone_1 = clone.default(x)
    bump_2 = acme.bump.default(clone_1)
    bump_3 = acme.bump.default(y)
    user_output a
    user_output clone
    user_output part
    user_output clone_1)"));
}

// A graph in which CALL(target, [operands], "extra JSON") stands for an unknown op of %0 and %1.
std::string WithCalls(const std::string& text) {
  const std::string call = R"(graphopt.opaque("acme.$1.default", [$2], '{"node": {"inputs": [)"
                           R"({"name": "x", "arg": {"as_tensor": {"name": "%0"}}}, )"
                           R"({"name": "y", "arg": {"as_tensor": {"name": "%1"}}}], )"
                           R"("outputs": [{"as_tensor": {"name": "=0"}}]}, $3}', [], [1, 1, 1]))";
  return std::regex_replace(text, std::regex(R"(CALL\((\w+), \[([^\]]*)\], (.*)\))"), call);
}

TEST(Pt2Writer, CopiesAnAliasUnlessTheCallHadTheSameTensor) {
  const auto calls = [](std::string_view same) {
    return Calls(WithCalls(Cat(R"(graph(x: i32[3]) {
      p = neg(x)
      q = abs(x)
      a: i32[3], p1: i32[3], q1: i32[3] = CALL(peek, [p, q], "same": [])
      b: i32[3], a1: i32[3], p2: i32[3] = CALL(mix, [a, p1], "same": )",
                               same, R"()
      return b
    })")));
  };
  EXPECT_THAT(calls("[0, 1]"), HasSubstr("acme.mix.default(a, contiguous)"));
  EXPECT_THAT(calls("[1]"), HasSubstr("clone = clone.default(a)\nb = acme.mix.default(clone, "));
}

TEST(Pt2Writer, KeepsTheAliasOfAViewThatAnUnknownOpGave) {
  const auto check = [](const Graph& graph) {
    const std::string calls = Calls(PrintGraph(graph, {.stored = true}));
    EXPECT_THAT(calls, HasSubstr(Lines(R"(
      contiguous = contiguous.default(mul)
      permute = permute.default(contiguous)
      slice_1 = slice.Tensor(permute)
      peek = acme.peek.default(slice_1))")));
    EXPECT_THAT(calls, HasSubstr("copy_.default(peek, full)\nadd = add.Tensor(contiguous)\n"));
  };
  Graph graph = Must(LoadGraph(Fixtures() / "programs/unknown_view.pt2"));
  Must(Optimize(graph, BuiltinRules()));
  check(graph);
  check(Must(Specialize(graph, {{SymbolsOf(graph)[0].name, 7}})));
}

TEST(Pt2Writer, RefusesAMalformedRecordOfSharing) {
  const auto refusal = [](std::string_view json) {
    return Message(EncodePt2(Parse(WithCalls(Cat(R"(graph(x: i32[3], y: i32[3]) {
      a: i32[3], x1: i32[3], y1: i32[3] = CALL(peek, [x, y], )",
                                                 json, R"()
      return a
    })")))));
  };
  EXPECT_THAT(refusal(R"("same": [2])"), HasSubstr("there is no operand 2"));
  EXPECT_THAT(refusal(R"("same": [], "views": "graph(s: i32[4]) { return s, s }")"),
              HasSubstr("input 0 of the views is not the node's operand 0"));
  EXPECT_THAT(refusal(R"("same": [], "views": "graph(s: i32[3]) { return s, neg(s) }")"),
              HasSubstr("neg is no view"));
  EXPECT_THAT(refusal(R"("same": [], "views": "graph(s: i32[3]) { return s }")"),
              HasSubstr("refers to '%1'"));
}

TEST(Pt2Writer, WritesAGraphWithoutARecordOfSharingOnlyWhereNoAliasCanMatter) {
  constexpr std::string_view kRefusal = "start again from the original .pt2";
  for (const char* name : {"version2/unknown.graph", "version2/unknown_view.graph"}) {
    const Graph old = Must(LoadGraph(Fixtures() / name));
    EXPECT_THAT(Message(EncodePt2(old)), HasSubstr(kRefusal));
    EXPECT_THAT(Message(EncodePt2(Parse(PrintGraph(old, {.stored = true})))), HasSubstr(kRefusal));
  }
  const auto written = [](std::string_view first, std::string_view second) {
    const auto call = [](std::string_view operands) {
      return Cat(
          "graphopt.opaque('acme.mix.default', [", operands, "], strides=[1, 1, 1], call='",
          R"({"inputs":[{"name":"x","arg":{"as_tensors":[{"name":"%0"},{"name":"%1"}]},"kind":1}],)",
          R"("outputs":[{"as_tensor":{"name":"=0"}}]}'))");
    };
    return Message(EncodePt2(Parse(
        Cat("version 2 graph(x: f32[2]) {\n",
            "p = sin(x)\n q = cos(x)\n a: f32[2], a0: f32[2], a1: f32[2] = ", call(first),
            "\n b: f32[2], b0: f32[2], b1: f32[2] = ", call(second), "\n return a, b, a0 }"))));
  };
  EXPECT_EQ(written("p, q", "neg(a), neg(a0)"), "no error");
  EXPECT_THAT(written("p, p", "neg(a), neg(a0)"), HasSubstr(kRefusal));
  EXPECT_THAT(written("p, q", "slice(a, 0, 0, 2), neg(a0)"), HasSubstr(kRefusal));
  EXPECT_THAT(written("p, q", "neg(a), a1"), HasSubstr(kRefusal));
}

TEST(Pt2Writer, KeepsTheFp8RecipeForStateFiles) {
  Graph graph = Parse("graph(x: f32[2]) { return neg(x) }");
  EXPECT_FALSE(Reloaded(graph).metadata().contains("fp8.recipe"));
  graph.metadata()["fp8.recipe"] = "delayed";
  EXPECT_EQ(Reloaded(graph).metadata().at("fp8.recipe"), "delayed");
}

TEST(Pt2Writer, KeepsUnknownOpsInOrder) {
  Graph graph = Must(LoadGraph(Fixtures() / "programs/unknown.pt2"));
  Must(Optimize(graph, BuiltinRules()));
  const auto unknown_ops = [](const Graph& in) {
    std::vector<std::string> targets;
    for (const NodeId node : in.nodes()) {
      if (in.op_def(node).name == "graphopt.opaque") targets.push_back(TargetOf(in, node));
    }
    return targets;
  };
  EXPECT_THAT(unknown_ops(graph), ::testing::Contains("acme.peek.default"));
  EXPECT_EQ(unknown_ops(Reloaded(graph)), unknown_ops(graph));
}

TEST(Pt2Writer, SaysWhatItCannotWrite) {
  const auto refusal = [](std::string_view text) { return Message(EncodePt2(Parse(text))); };
  EXPECT_EQ(refusal("graph(x: f32[2]) { return graphopt.quantize(x, 2.0, e5m2) }"),
            "PyTorch has no graphopt.quantize; call LowerFusedOps() first");
  EXPECT_THAT(refusal("graph(x: f32[2]) { return graphopt.scan(x), graphopt.argsort(x) }"),
              HasSubstr("PyTorch has no form of graphopt.argsort, graphopt.scan"));
  EXPECT_EQ(refusal(R"(graph(w: f32[2] = parameter("w")) { return w })"),
            "the weight 'w' has no data");
  EXPECT_THAT(refusal(R"(graph(x: f32[2]) { return x, x }
    metadata "torch.out_spec" "[1, {\"type\": null, \"children_spec\": []}]")"),
              HasSubstr("'torch.out_spec' nests 1 values, but the graph has 2"));
}

TEST(LowerFusedOps, LeavesATensOpsAsTheyAre) {
  Graph graph = Parse(R"(graph(x: f32[2, 2]) {
    q, top = graphopt.quantize_amax(softmax(x, 1), 2.0, e5m2)
    return q, top
  })");
  std::vector<std::string> ops;
  for (const auto& [op, count] : Must(LowerFusedOps(graph, BuiltinRules())).ops) ops.push_back(op);
  EXPECT_THAT(
      ops, ::testing::ElementsAre("aten._to_copy.default", "aten.abs.default", "aten.amax.default",
                                  "aten.mul.Tensor", "aten.softmax.int"));
}

}  // namespace
}  // namespace graphopt::test
