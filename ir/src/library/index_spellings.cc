// The other spellings that PyTorch records for the ops of index.def, and for views.
#include "ir/src/formats/aten_spellings.h"
#include "ir/src/status.h"

namespace graphopt {

void AddIndexSpellings(std::map<std::string, Spelling, std::less<>>& all) {
  using Aliasing = Spelling::Aliasing;
  const auto add = [&](std::string_view op, std::initializer_list<std::string> targets,
                       Spelling spelling) {
    spelling.op = OpTable::Builtin()->Find(op);
    GO_CHECK(static_cast<bool>(spelling.op));
    for (const std::string& target : targets) all[target] = spelling;
  };
  const auto shaped = [](Aliasing aliasing) {
    return Spelling{.op = {}, .arguments = Spelling::Arguments::kResultShape, .aliasing = aliasing};
  };
  const Spelling view{.op = {}, .aliasing = Aliasing::kAlways};

  add("reshape", {"ravel"}, shaped(Aliasing::kIfDense));
  add("reshape", {"atleast_1d", "atleast_2d", "atleast_3d", "_reshape_alias"},
      shaped(Aliasing::kAlways));
  add("transpose", {"mH", "adjoint"}, view);
  add("t", {"matrix_H"}, view);
  add("diagonal", {"linalg_diagonal"},
      {.op = {}, .aliasing = Aliasing::kAlways, .implied = {{"dim1", -2}, {"dim2", -1}}});
  add("split", {"unsafe_split.Tensor"}, view);
  add("split_with_sizes", {"unsafe_split_with_sizes"}, view);
  add("chunk", {"unsafe_chunk"}, view);

  const auto several = [](Spelling::Arguments arguments, std::vector<NamedArg> implied = {}) {
    return Spelling{.op = {}, .arguments = arguments, .implied = std::move(implied)};
  };
  using enum Spelling::Arguments;
  add("slice", {"tensor_split.sections", "tensor_split.indices", "vsplit.int", "vsplit.array"},
      several(kPieces, {{"dim", 0}}));
  add("slice", {"hsplit.int", "hsplit.array"}, several(kPieces, {{"dim", 1}}));
  add("slice", {"dsplit.int", "dsplit.array"}, several(kPieces, {{"dim", 2}}));
  add("reshape", {"atleast_1d.Sequence", "atleast_2d.Sequence", "atleast_3d.Sequence"},
      several(kListViews));
  add("expand", {"broadcast_tensors"}, several(kListViews));
  add("expand", {"meshgrid", "meshgrid.indexing"}, several(kListViews, {{"indexing", "ij"}}));

  const Spelling bag{.op = {}, .crops_vectors = true};
  add("_embedding_bag", {"_embedding_bag", "_embedding_bag_forward_only", "embedding_bag"}, bag);
  add("embedding_bag.padding_idx", {"embedding_bag.padding_idx"}, bag);
  add("flip", {"flipud"}, {.op = {}, .implied = {{"dims", 0}}});
  add("flip", {"fliplr"}, {.op = {}, .implied = {{"dims", 1}}});
  add("pad", {"_pad_circular"}, {.op = {}, .implied = {{"mode", "circular"}}});
  add("index_put", {"_index_put_impl"}, {.op = {}, .renamed = {{"unsafe", ""}}});
  add("convolution", {"_convolution", "_convolution.deprecated"},
      {.op = {}, .renamed = {{"benchmark", ""}, {"deterministic", ""}, {"allow_tf32", ""}}});

  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
        "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
        "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    Spelling vec{.op = {}, .renamed = {{"scale_factors", ""}}, .sized_by_result = "output_size"};
    const OpTable& ops = *OpTable::Builtin();
    for (const Param& param : ops[ops.Find(name)].params) {
      if (param.name.starts_with("scales")) {
        vec.renamed.emplace_back(Cat("scale_factors.", vec.sized_dims++), param.name);
      }
    }
    add(name, {Cat(name, ".vec")}, vec);
  }
}

}  // namespace graphopt
