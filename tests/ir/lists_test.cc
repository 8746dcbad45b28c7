// Calls of the _foreach ops. python/tests/test_lists.py compares them all with PyTorch.
#include "ir/internal/import/importer.h"
#include "patterns/internal/traced_rule.h"
#include "tests/support/support.h"

namespace graphopt::test {
namespace {

class ListCalls : public ::testing::Test {
 protected:
  using Tensors = std::vector<ValueId>;

  ValueId Declared(const std::string& name, DType dtype = DType::kF32, const Ints& shape = {2}) {
    return importer_.Declare({name, dtype, StridedView::Dense(shape), "cpu"});
  }
  ValueId Given(const std::string& name, DType dtype = DType::kF32) {
    const ValueId tensor = Declared(name, dtype);
    Must(importer_.AddInput({.name = name}, tensor, ""));
    return tensor;
  }
  absl::StatusOr<std::string> Try(std::string_view op, std::vector<NamedArg> args,
                                  const Tensors& results = {}) {
    const std::string target = Cat("torch.ops.aten._foreach_", op);
    return importer_.TryCall({target, std::move(args), 0, results, ""});
  }
  std::string Finished(const Tensors& outputs) {
    for (const ValueId output : outputs) Must(importer_.AddOutput(output));
    Must(importer_.Finish());
    Must(Canonicalize(graph_));
    return Body(graph_);
  }

  Graph graph_;
  Importer importer_{graph_};
  const ValueId a_ = Given("a");
  const ValueId b_ = Given("b");
};

TEST_F(ListCalls, GiveEachItemItsOwnNumber) {
  const Tensors results = {Declared("p"), Declared("q")};
  EXPECT_EQ(Must(Try("addcmul.ScalarList",
                     {{"self", Tensors{a_, b_}},
                      {"tensor1", Tensors{b_, a_}},
                      {"tensor2", Tensors{b_, b_}},
                      {"scalars", {}},
                      {"scalars.0", 0.5},
                      {"scalars.1", 3}},
                     results)),
            "");
  EXPECT_EQ(Finished(results), Lines(R"(p = addcmul(a, b, b, value=0.5)
                                        q = addcmul(b, a, b, value=3)
                                        return p, q)"));
}

TEST_F(ListCalls, TakeTheirFactorsFromATensor) {
  const Tensors results = {Declared("p"), Declared("q")};
  const Tensors both = {a_, a_};
  EXPECT_EQ(
      Must(Try("addcdiv.Tensor",
               {{"self", both}, {"tensor1", both}, {"tensor2", both}, {"scalars", b_}}, results)),
      "");
  Finished(results);
  const TensorType type{DType::kF32, {2}};
  const TensorMap got = RunOn(Device::kReference, graph_,
                              {{"a", Tensor(type, {4, 4})}, {"b", Tensor(type, {2, -3})}});
  EXPECT_EQ(got.at("output_0").GetFloat(1), 6);
  EXPECT_EQ(got.at("output_1").GetFloat(0), 1);
}

TEST_F(ListCalls, LetAnItemSeeWhatEarlierOnesWrote) {
  EXPECT_EQ(Must(Try("sub_.List", {{"self", Tensors{a_, b_}}, {"other", Tensors{b_, a_}}})), "");
  Finished({a_, b_});
  const TensorType type{DType::kF32, {2}};
  const TensorMap results =
      RunOn(Device::kReference, graph_, {{"a", Tensor(type, {5, 5})}, {"b", Tensor(type, {1, 1})}});
  EXPECT_EQ(results.at("output_0").GetFloat(0), 4);
  EXPECT_EQ(results.at("output_1").GetFloat(0), -3);
}

TEST_F(ListCalls, WriteNothingIfALaterItemIsNotSupported) {
  const ValueId narrow = Given("narrow", DType::kE5M2);
  EXPECT_THAT(Must(Try("frac_.default", {{"self", Tensors{a_, narrow}}})),
              HasSubstr("not defined for"));
  EXPECT_EQ(Finished({a_}), Lines("return a"));
}

TEST_F(ListCalls, RefuseListsThatDoNotFit) {
  EXPECT_THAT(Message(Try("add_.List", {{"self", Tensors{a_, b_}}, {"other", Tensors{a_}}})),
              HasSubstr("items in"));
  EXPECT_THAT(Message(Try("neg.default", {{"self", Tensors{a_, b_}}}, {Declared("p")})),
              HasSubstr("expected 2 results"));
  EXPECT_THAT(Message(Try("neg_.default", {{"self", a_}})), HasSubstr("expected a list"));
  EXPECT_EQ(Must(Try("add.List_out", {{"self", Tensors{a_}}})), "unknown op");
  EXPECT_EQ(Must(Try("t.default", {{"self", Tensors{a_}}})), "unknown op");
}

}  // namespace
}  // namespace graphopt::test
