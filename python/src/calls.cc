#include "python/src/calls.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "ir/internal/support/huge_pages.h"
#include "ir/internal/support/out_of_memory.h"

namespace graphopt::python {
namespace {

// A step that moves less is over before another thread could make use of the GIL.
constexpr int64_t kLeastBytesWithoutGil = int64_t{32} * 1024;
// Taking the GIL from a busy thread can cost 5 ms.
constexpr std::chrono::milliseconds kPollInterval{20};

// The stride of a dim of size 1 means nothing.
bool HasLayout(std::span<const int64_t> sizes, const Layout& layout) {
  const Ints& shape = layout.type.shape;
  if (!std::ranges::equal(sizes.subspan(1, sizes[0]), shape)) return false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && sizes[1 + shape.size() + dim] != layout.strides[dim])
      return layout.type.numel() == 0;
  }
  return true;
}

}  // namespace

bool AnyWrittenOverlap(std::vector<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::start);
  uintptr_t reach = 0;
  uintptr_t written_reach = 0;
  for (const auto& [start, end, written] : extents) {
    if (start == end) continue;
    if (start < (written ? reach : written_reach)) return true;
    reach = std::max(reach, end);
    if (written) written_reach = std::max(written_reach, end);
  }
  return false;
}

// Replaces an array that cannot be used as it is.
void* Invocation::ReadArgument(size_t position, nb::object& array,
                               std::vector<int64_t>& signature) {
  const auto& [input, dtype, written] = function_.arguments()[position];
  if (const auto address = library_.Read(array, dtype, written, signature)) return *address;
  const std::string& name = function_.NameOf(position);
  if (written) originals_.emplace_back(array, input);
  array = library_.arrays().attr("plain")(name, array, written);
  if (const auto address = library_.Read(array, dtype, written, signature)) return *address;
  const Graph& graph = function_.guest().graph();
  const auto shape = nb::cast<std::vector<int64_t>>(nb::tuple(array.attr("shape")));
  const TensorType found{DTypeNamed(nb::cast<std::string>(library_.arrays().attr("dtype")(array))),
                         {shape.begin(), shape.end()}};
  throw Failure(Invalid("input '", name, "': expected ", graph.type(graph.inputs()[input].value),
                        ", found ", found));
}

bool Invocation::ReadAsBefore(std::span<Given> given, const nb::list& arguments,
                              const std::vector<int64_t>& sizes) {
  binding_ = function_.latest();
  const nb::object& recognizes = binding_->recognizes;
  if (!recognizes || recognizes.is_none() || sizes != binding_->sizes) return false;
  const nb::object same =
      nb::steal(PyObject_CallObject(recognizes.ptr(), nb::tuple(arguments).ptr()));
  if (!same) throw nb::python_error();
  for (size_t i = 0; same.is(Py_True) && i < given.size(); ++i) {
    given[i].address = library_.AddressOf(given[i].array);
    if (!library_.CanUse(given[i].address, function_.arguments()[i].dtype)) return false;
  }
  return same.is(Py_True);
}

void Invocation::ReadAnew(std::span<Given> given, const nb::list& arguments,
                          const std::vector<int64_t>& sizes) {
  std::vector<int64_t> signature = {reinterpret_cast<intptr_t>(&library_), std::ssize(sizes)};
  signature.reserve(2 + sizes.size() + 8 * given.size());
  signature.insert(signature.end(), sizes.begin(), sizes.end());
  bool are_plain = true;
  for (size_t i = 0; i < given.size(); ++i) {
    given[i].address = ReadArgument(i, given[i].array, signature);
    are_plain = are_plain && given[i].array.is(nb::object(arguments[i]));
  }
  binding_ = function_.BindingFor(signature);
  if (binding_->recognizes || !are_plain) return;
  binding_->sizes = sizes;
  binding_->recognizes = function_.hooks().attr("recognizer")(arguments);
}

Invocation::Invocation(Function& function, Library& library, nb::list arguments,
                       const std::vector<int64_t>& sizes)
    : function_(function), library_(library) {
  const size_t count = function.arguments().size();
  if (arguments.size() != count)
    throw Failure(Invalid("expected ", count, " arrays, found ", arguments.size()));
  std::vector<Given> given(count);
  for (size_t i = 0; i < count; ++i) given[i].array = arguments[i];
  if (!ReadAsBefore(given, arguments, sizes)) ReadAnew(given, arguments, sizes);
  const Contract& contract = *binding_->contract;

  // A plan writes in place as soon as it has read that input, whatever else lies there.
  std::vector<Extent> extents;
  for (size_t i = 0; function.writes() && i < count; ++i) {
    const auto start = reinterpret_cast<uintptr_t>(given[i].address);
    extents.push_back({start, start + binding_->spans[i], function.arguments()[i].written});
  }
  const bool overlap = AnyWrittenOverlap(std::move(extents));
  if (overlap || !originals_.empty()) function.hooks().attr("may_overlap")(arguments);

  arrays_.resize(contract.blocks.size());
  run_.emplace(function.guest(), binding_->contract, static_cast<Host&>(*this),
               library.CurrentStream());
  for (size_t i = 0; i < count; ++i) {
    const auto& [input, dtype, written] = function.arguments()[i];
    auto& [array, address] = given[i];
    if (binding_->copied[i] || (overlap && written)) {
      if (array.is(nb::object(arguments[i]))) originals_.emplace_back(array, input);
      array = library.Copy(array, *contract.blocks[input].layout);
      address = library.AddressOf(array);
    }
    arrays_[input] = std::move(array);
    run_->Give(input, address);
  }
  arguments.clear();
}

void Invocation::HoldGil() {
  if (without_gil_ != nullptr) PyEval_RestoreThread(std::exchange(without_gil_, nullptr));
}

absl::StatusOr<void*> Invocation::Allocate(int block) {
  const auto& [size_bytes, layout] = binding_->contract->blocks[block];
  void* address = nullptr;
  if (layout || library_.on_gpu()) {
    HoldGil();
    nb::object& maker = binding_->makers[block];
    if (!maker) maker = library_.Maker(layout.value_or(Layout{{DType::kU8, {size_bytes}}, {1}}));
    arrays_[block] = maker();
    address = library_.AddressOf(arrays_[block]);
  } else {
    scratch_.resize(arrays_.size());
    address = scratch_[block].Acquire(size_bytes);
    if (address == nullptr) return OutOfMemory();
  }
  if (!library_.on_gpu()) PreferHugePages(address, size_bytes);
  return address;
}

void Invocation::Release(int block) {
  if (arrays_[block]) {
    HoldGil();
    arrays_[block].reset();
  } else if (block < std::ssize(scratch_)) {
    scratch_[block].Release();
  }
}

absl::Status Invocation::BeforeStep(int64_t bytes, bool may_stop) {
  if (bytes < kLeastBytesWithoutGil) return absl::OkStatus();
  if (may_stop && (without_gil_ == nullptr || Clock::now() - polled_ > kPollInterval)) {
    HoldGil();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    polled_ = Clock::now();
  }
  if (without_gil_ == nullptr) without_gil_ = PyEval_SaveThread();
  return absl::OkStatus();
}

void Invocation::TakeResult(const Contract::Handed& result, nb::object array) {
  const auto& [block, layout] = result;
  if (block < 0) return;
  std::vector<int64_t> sizes;
  std::optional<void*> address = library_.Read(array, layout.type.dtype, false, sizes);
  if (!address || !HasLayout(sizes, layout)) {
    array = library_.Copy(array, layout);
    address = library_.AddressOf(array);
  }
  arrays_[block] = std::move(array);
  run_->Give(block, *address);
}

nb::object Invocation::ArrayOf(const Contract::Handed& handed) const {
  const nb::object& array = arrays_[handed.block];
  return binding_->contract->blocks[handed.block].layout == handed.layout
             ? array
             : library_.View(array, handed.layout);
}

nb::object Invocation::Finish() {
  for (const auto& [original, block] : originals_)
    library_.arrays().attr("write")(original, arrays_[block]);
  nb::list outputs;
  auto tensor = binding_->contract->outputs.begin();
  for (const nb::object& constant : binding_->constants)
    outputs.append(constant ? constant : ArrayOf(*tensor++));
  run_.reset();
  originals_.clear();
  arrays_.clear();
  scratch_.clear();
  return outputs;
}

nb::object Invocation::Advance(nb::list results) {
  const std::vector<Contract::HostStep>& host_steps = binding_->contract->host_steps;
  if (!run_ || results.size() != (host_step_ < 0 ? 0 : host_steps[host_step_].results.size()))
    throw Failure(Invalid("the call does not wait for ", results.size(), " results"));
  for (size_t i = 0; i < results.size(); ++i)
    TakeResult(host_steps[host_step_].results[i], results[i]);
  results.clear();
  {
    const absl::Cleanup hold = [this] { HoldGil(); };
    host_step_ = OrThrow(run_->Advance());
  }
  if (host_step_ < 0) return Finish();
  nb::list operands;
  for (const Contract::Handed& operand : host_steps[host_step_].operands)
    operands.append(ArrayOf(operand));
  return operands;
}

}  // namespace graphopt::python
