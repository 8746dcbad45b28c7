// Unrolls recurrent layers. It adds only ops that need no more lowering, since a long sequence
// would otherwise pass the limit on rewrites.
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "ir/src/dtypes.h"
#include "ir/src/ops.h"
#include "patterns/src/function_table.h"
#include "patterns/src/functions.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

// The weights of one direction of one layer. Those after the first two may be None.
struct Layer {
  Arg input, hidden, input_bias, hidden_bias, projection;
};

// Only an LSTM has a cell.
struct State {
  Arg hidden, cell;
};

// After the first failure it adds nothing, and gives None for every value.
class Unroller {
 public:
  Unroller(Match& match, std::string kind, DType dtype)
      : match_(match), kind_(std::move(kind)), dtype_(dtype) {}

  // Runs over x[steps, batch, width], and gives each step's hidden state.
  Arg Run(const Arg& x, const Layer& layer, bool backward, State& state) {
    if (!status_.ok()) return {};
    const Ints shape = match_.graph().type(x.value()).shape;
    // The input's share of every step is one large product.
    const Arg rows = Add(Op::kReshape, {x, Ints{shape[0] * shape[1], shape[2]}});
    const Arg shares = Affine(rows, layer.input, layer.input_bias);
    std::vector<Arg> steps(shape[0]);
    for (int64_t i = 0; i < shape[0] && status_.ok(); ++i) {
      const int64_t step = backward ? shape[0] - 1 - i : i;
      Step(Add(Op::kSlice, {shares, 0, step * shape[1], (step + 1) * shape[1]}), layer, state);
      steps[step] = state.hidden;
    }
    return Add(Op::kStack, {List(steps), 0});
  }

  Arg Add(Op op, Args args) {
    if (!status_.ok()) return {};
    Result added = match_.Add(IdOf(op), std::move(args));
    status_ = added.status();
    return std::move(added).value_or(Arg());
  }

  // Leaves out each None.
  static Arg List(const std::vector<Arg>& items) {
    std::vector<ValueId> values;
    for (const Arg& item : items) {
      if (item.is_value()) values.push_back(item.value());
    }
    return values;
  }

  const absl::Status& status() const { return status_; }

 private:
  Arg As(const Arg& x, DType dtype) {
    return x.is_value() && match_.graph().type(x.value()).dtype != dtype
               ? Add(Op::kCast, {x, dtype})
               : x;
  }
  Arg Wide(const Arg& x) { return As(x, ComputeDType(dtype_)); }
  Arg Plus(const Arg& a, const Arg& b) { return b.is_none() ? a : Add(Op::kAdd, {a, b}); }
  Arg Times(const Arg& a, const Arg& b) { return Add(Op::kMul, {a, b}); }
  Arg Tanh(const Arg& x) { return Add(Op::kTanh, {x}); }
  Arg Sigmoid(const Arg& x) {
    return Add(Op::kDiv, {1.0, Plus(Add(Op::kExp, {Add(Op::kNeg, {x})}), 1.0)});
  }
  Arg Affine(const Arg& x, const Arg& weight, const Arg& bias) {
    const Arg columns = Add(Op::kPermute, {weight, Ints{1, 0}});
    const Arg product = Add(Op::kGemm, {x, columns, ComputeDType(dtype_)});
    return Plus(product, Wide(bias));
  }

  template <int Count>
  std::array<Arg, Count> Gates(const Arg& all) {
    std::array<Arg, Count> gates;
    const int64_t width = all.is_value() ? match_.graph().type(all.value()).shape[1] / Count : 0;
    for (int i = 0; i < Count; ++i)
      gates[i] = Add(Op::kSlice, {all, 1, i * width, (i + 1) * width});
    return gates;
  }

  void Step(const Arg& share, const Layer& layer, State& state) {
    const Arg own = Affine(state.hidden, layer.hidden, layer.hidden_bias);
    Arg hidden;
    if (kind_ == "gru") {
      const auto [x_reset, x_keep, x_new] = Gates<3>(share);
      const auto [h_reset, h_keep, h_new] = Gates<3>(own);
      const Arg fresh = Tanh(Plus(x_new, Times(Sigmoid(Plus(x_reset, h_reset)), h_new)));
      const Arg keep = Sigmoid(Plus(x_keep, h_keep));
      hidden = Plus(fresh, Times(keep, Add(Op::kSub, {Wide(state.hidden), fresh})));
    } else if (kind_ == "lstm") {
      const auto [admit, keep, fresh, show] = Gates<4>(Plus(share, own));
      const Arg admitted = Sigmoid(admit);
      const Arg added = Times(admitted, Tanh(fresh));
      const Arg kept = Sigmoid(keep);
      state.cell = As(Plus(Times(kept, Wide(state.cell)), added), dtype_);
      const Arg shown = Sigmoid(show);
      hidden = Times(shown, Tanh(Wide(state.cell)));
    } else {
      hidden = kind_ == "tanh" ? Tanh(Plus(share, own)) : Add(Op::kClamp, {Plus(share, own), 0});
    }
    if (layer.projection.is_value()) hidden = Affine(As(hidden, dtype_), layer.projection, {});
    state.hidden = As(hidden, dtype_);
  }

  Match& match_;
  std::string kind_;
  DType dtype_;
  absl::Status status_;
};

// The output and the last states, for x[steps, batch, width] and arguments as aten.lstm has them.
Result Unrolled(Match& match, const Arg& kind, ValueId x, const Arg& states, const Arg& params,
                int64_t layers, int64_t directions) {
  const TensorType input = match.graph().type(x);
  if (kind.kind() != Arg::Kind::kString || input.rank() != 3 ||
      states.kind() != Arg::Kind::kValues || params.kind() != Arg::Kind::kValues || layers < 1 ||
      directions < 1 || directions > 2 || std::ssize(params.values()) / layers / directions < 2 ||
      states.values().empty()) {
    return Invalid("expected the arguments of a recurrent layer");
  }
  const int64_t each = std::ssize(params.values()) / layers / directions;
  Unroller unroller(match, kind.text(), input.dtype);
  Arg sequence = x;
  std::vector<Arg> hiddens;
  std::vector<Arg> cells;
  for (int64_t first = 0; first < layers * directions; first += directions) {
    std::vector<Arg> outputs;
    for (int64_t i = first; i < first + directions; ++i) {
      const auto param = [&](int64_t index, bool present = true) {
        return present ? Arg(params.values()[i * each + index]) : Arg();
      };
      const Layer layer{param(0), param(1), param(2, each >= 4), param(3, each >= 4),
                        param(each - 1, each % 2 == 1)};
      State state{unroller.Add(Op::kSelect, {states.values()[0], 0, i}), {}};
      if (kind == "lstm") state.cell = unroller.Add(Op::kSelect, {states.values().back(), 0, i});
      outputs.push_back(unroller.Run(sequence, layer, i > first, state));
      hiddens.push_back(state.hidden);
      cells.push_back(state.cell);
    }
    sequence = directions == 1 ? outputs[0] : unroller.Add(Op::kCat, {Unroller::List(outputs), 2});
  }
  std::vector<Arg> results = {sequence, unroller.Add(Op::kStack, {Unroller::List(hiddens), 0})};
  if (kind == "lstm") results.push_back(unroller.Add(Op::kStack, {Unroller::List(cells), 0}));
  GO_RETURN_IF_ERROR(unroller.status());
  return Unroller::List(results);
}

}  // namespace

void AddRecurrenceFunctions(Registry::Contents& contents) {
  DefineFunction(contents, "unrolled", Unrolled);
}

}  // namespace graphopt
