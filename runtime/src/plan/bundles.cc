#include "runtime/src/plan/bundles.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "runtime/src/fuser/order.h"

namespace graphopt {
namespace {

// A device may cut a bundle into several launches, and a run looks up all its buffers for each.
constexpr size_t kMostBundledBuffers = size_t{1} << 15;

// Positions are those of the new steps.
class Bundler {
 public:
  explicit Bundler(Plan& plan)
      : plan_(plan), uses_(plan.buffers.size()), steps_left_(plan.buffers.size()) {}

  void Run() {
    std::vector<Step> given = std::exchange(plan_.steps, {});
    for (const Step& step : given) {
      for (const int buffer : step.buffers) ++steps_left_[buffer];
    }
    for (Step& step : given) Place(std::move(step));
    for (auto& [position, bundle] : bundles_) {
      if (bundle.members.size() == 1) continue;
      Step& step = plan_.steps[position];
      step.description = Cat(bundle.members.size(), " x flat[up to ", bundle.kernel.dims[0], "]",
                             step.description.substr(step.description.find(" -> ")), ", ...");
      step.work = std::move(bundle);
    }
  }

 private:
  struct Use {
    int last_read = -1;
    int last_write = -1;
    int64_t written_end = 0;  // in bytes; nothing from here on has been written
  };
  // What a step does to one of its buffers.
  struct Touch {
    int buffer;
    bool writes;
    int64_t start = 0;  // of the bytes that it writes
    int64_t end = INT64_MAX;
  };

  // A new state that is written in place is the old one's memory.
  Use& UseOf(int buffer) {
    const int input = plan_.buffers[buffer].input;
    return uses_[input >= 0 ? input : buffer];
  }

  static std::vector<Touch> Touches(const Step& step, const std::optional<Bundle>& alone) {
    std::vector<Touch> touches;
    for (int i = 0; i < std::ssize(step.buffers); ++i) {
      Touch& touch = touches.emplace_back(Touch{step.buffers[i], false});
      touch.writes = std::ranges::count(step.written, touch.buffer) > 0;
      if (!touch.writes || !alone) continue;
      touch.start = alone->members[0].offsets_bytes[i];
      touch.end = touch.start + BytesWritten(alone->kernel, i);
    }
    return touches;
  }

  static int64_t BytesWritten(const Kernel& kernel, int buffer) {
    int64_t bytes = 0;
    const auto note = [&](const Access& access, DType dtype) {
      if (access.buffer == buffer) bytes = std::max(bytes, kernel.Footprint(access, dtype));
    };
    for (const Store& store : kernel.stores) note(store.access, kernel.instrs[store.value].dtype);
    for (const Reduction& reduction : kernel.reductions) {
      for (const Reduction::Output& output : reduction.outputs) note(output.access, output.dtype);
    }
    return bytes;
  }

  bool WritesInput(const Touch& touch) const {
    return touch.writes && plan_.buffers[touch.buffer].input >= 0;
  }
  // What a host step gives or gets may be the memory of any input.
  bool IsHosts(const Touch& touch) const {
    const Buffer& buffer = plan_.buffers[touch.buffer];
    return buffer.kind == Buffer::Kind::kGiven || buffer.handed;
  }
  bool IsLarge(const Touch& touch) const { return !IsSmall(plan_.buffers[touch.buffer]); }
  bool Allocates(const Touch& touch) const {
    return touch.writes && IsLarge(touch) && !WritesInput(touch) &&
           uses_[touch.buffer].last_write < 0;
  }
  bool Releases(const Touch& touch) const {
    const bool passing = plan_.buffers[touch.buffer].IsTemporary() || IsHosts(touch);
    return !touch.writes && IsLarge(touch) && passing && steps_left_[touch.buffer] == 1;
  }

  // The first step that the touches could be a part of.
  int Earliest(const std::vector<Touch>& touches) {
    int after = barrier_;
    for (const Touch& touch : touches) {
      const Use& use = UseOf(touch.buffer);
      if (!touch.writes || touch.start < use.written_end) after = std::max(after, use.last_write);
      if (touch.writes) after = std::max(after, use.last_read);
      // Up to the first write, a run may still fail and allocate.
      if (WritesInput(touch))
        after = std::max({after, last_of_host_, std::min(first_input_write_, end()) - 1});
      if (IsHosts(touch)) after = std::max(after, last_input_write_);
      if (Allocates(touch)) after = std::max(after, last_release_);
    }
    return after + 1;
  }

  void Note(const std::vector<Touch>& touches, int position, bool is_member) {
    for (const Touch& touch : touches) {
      Use& use = UseOf(touch.buffer);
      int& last = touch.writes ? use.last_write : use.last_read;
      last = std::max(last, position);
      if (touch.writes) use.written_end = std::max(use.written_end, touch.end);
      if (WritesInput(touch)) {
        first_input_write_ = std::min(first_input_write_, position);
        last_input_write_ = std::max(last_input_write_, position);
      }
      if (IsHosts(touch)) last_of_host_ = std::max(last_of_host_, position);
      // Any other large step may have scratch memory, or be the last to read a saved input.
      if (Releases(touch) || (!is_member && IsLarge(touch)))
        last_release_ = std::max(last_release_, last);
      --steps_left_[touch.buffer];
    }
  }

  void Place(Step step) {
    const auto* kernel = std::get_if<Kernel>(&step.work);
    std::optional<Bundle> alone;
    if (kernel != nullptr && step.fallback.empty()) alone = AsBundle(*kernel);
    const std::vector<Touch> touches = Touches(step, alone);
    // Kernels that each trade one large buffer for another would hold both for all of them at once.
    if (std::ranges::any_of(touches, [&](const Touch& touch) { return Allocates(touch); }) &&
        std::ranges::any_of(touches, [&](const Touch& touch) { return Releases(touch); }))
      alone.reset();

    int position = end();
    if (alone) {
      int& latest = latest_.try_emplace(BodyOf(*alone), -1).first->second;
      if (latest < Earliest(touches) ||
          plan_.steps[latest].buffers.size() + step.buffers.size() > kMostBundledBuffers)
        latest = end();
      position = latest;
    }
    Note(touches, position, alone.has_value());
    if (std::holds_alternative<HostCall>(step.work) || std::holds_alternative<Verdict>(step.work))
      barrier_ = position;
    if (position == end()) {
      if (alone) bundles_.emplace(position, *std::move(alone));
      plan_.steps.push_back(std::move(step));
    } else if (alone) {
      Join(position, step, *alone);
    }
  }

  void Join(int position, const Step& step, const Bundle& alone) {
    Bundle& bundle = bundles_.at(position);
    bundle.members.push_back(alone.members[0]);
    bundle.kernel.dims[0] = std::max(bundle.kernel.dims[0], alone.members[0].size);
    Step& joined = plan_.steps[position];
    joined.buffers.insert(joined.buffers.end(), step.buffers.begin(), step.buffers.end());
    joined.written.insert(joined.written.end(), step.written.begin(), step.written.end());
  }

  int end() const { return static_cast<int>(plan_.steps.size()); }

  Plan& plan_;
  std::vector<Use> uses_;          // by buffer
  std::vector<int> steps_left_;    // by buffer: the steps with it that are yet to be placed
  std::map<int, Bundle> bundles_;  // by position
  std::map<Ints, int> latest_;     // by body
  int barrier_ = -1;
  int first_input_write_ = INT32_MAX;
  int last_input_write_ = -1;
  int last_of_host_ = -1;
  int last_release_ = -1;
};

}  // namespace

std::optional<Bundle> AsBundle(Kernel kernel) {
  if (kernel.schedule != Kernel::Schedule::kFlat || kernel.dims.size() != 1 || kernel.gate >= 0)
    return std::nullopt;
  std::vector<std::optional<int64_t>> offsets(kernel.num_buffers);
  bool fits = true;
  const auto take_offset = [&](Access& access, DType dtype) {
    const int64_t bytes = std::exchange(access.offset, 0) * SizeBytes(dtype);
    fits = fits && offsets[access.buffer].value_or(bytes) == bytes &&
           (access.IsFixed() || (access.strides[0] == 1 && bytes % kLentAlignment == 0));
    offsets[access.buffer] = bytes;
  };
  for (Instr& instr : kernel.instrs) {
    if (instr.primitive == Primitive::kIndex || instr.primitive == Primitive::kTake)
      return std::nullopt;
    if (instr.ReadsMemory()) take_offset(instr.access, instr.dtype);
  }
  for (Store& store : kernel.stores) take_offset(store.access, kernel.instrs[store.value].dtype);
  for (Reduction& reduction : kernel.reductions) {
    for (Reduction::Output& output : reduction.outputs) take_offset(output.access, output.dtype);
  }
  if (!fits) return std::nullopt;
  Bundle::Member member{kernel.dims[0], {}};
  for (const std::optional<int64_t>& offset : offsets)
    member.offsets_bytes.push_back(offset.value_or(0));
  return Bundle{std::move(kernel), {std::move(member)}};
}

Ints BodyOf(const Bundle& bundle) {
  const Kernel& kernel = bundle.kernel;
  Ints body;
  const auto add = [&](auto... parts) { (body.push_back(static_cast<int64_t>(parts)), ...); };
  add(kernel.instrs.size(), kernel.stores.size());
  for (const Instr& instr : kernel.instrs) {
    add(instr.primitive, instr.dtype, instr.operands[0], instr.operands[1], instr.operands[2],
        instr.access.buffer, instr.access.IsFixed(), instr.bits);
  }
  for (const auto& [value, access] : kernel.stores) add(value, access.buffer, access.IsFixed());
  for (const Reduction& reduction : kernel.reductions) {
    add(reduction.kind, reduction.value, std::bit_cast<int64_t>(reduction.correction),
        reduction.outputs.size());
    for (const auto& [result, dtype, access] : reduction.outputs) add(result, dtype, access.buffer);
  }
  return body;
}

void BundleSteps(Plan& plan) { Bundler(plan).Run(); }

}  // namespace graphopt
