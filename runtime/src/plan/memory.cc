#include "runtime/src/plan/memory.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

#include "runtime/src/plan/arena.h"

namespace graphopt {
namespace {

// Asking the host for a block takes about a microsecond, which is little beside a pass over this.
constexpr int64_t kLeastOwnBlockBytes = int64_t{256} * 1024;
// A block waits this many steps for its next use at the most, which keeps planning linear.
constexpr size_t kLongestIdleSteps = 256;

class MemoryPlanner {
 public:
  MemoryPlanner(Plan& plan, bool borrows)
      : plan_(plan), buffers_(plan.buffers), end_(plan.steps.size()), borrows_(borrows) {}

  void Run() {
    for (Buffer& buffer : buffers_) {
      if (buffer.kind == Buffer::Kind::kInPlace) buffer.block = buffer.input;
    }
    const auto is_input = [&](int buffer) { return buffers_[buffer].input >= 0; };
    const auto writes = [&](const Step& one) { return std::ranges::any_of(one.written, is_input); };
    plan_.first_write = std::ranges::find_if(plan_.steps, writes) - plan_.steps.begin();
    FindLives();
    ChainOverwrites();
    std::vector<int> own;
    std::vector<int> packed;
    for (int i = 0; i < std::ssize(buffers_); ++i) {
      if (lives_[i].empty() || buffers_[i].block >= 0) continue;
      // What comes after the first write is allocated before it, so it had better be packed.
      if (borrows_ && buffers_[i].size_bytes >= kLeastOwnBlockBytes &&
          lives_[i].first <= plan_.first_write &&
          (buffers_[i].IsTemporary() || buffers_[i].kind == Buffer::Kind::kResult)) {
        own.push_back(i);
      } else if (buffers_[i].IsTemporary()) {
        packed.push_back(i);
      }
    }
    PlaceInArena(plan_, lives_, std::move(packed), !borrows_);
    Settle();
    ShareBlocks(std::move(own));
    Settle();
    AddExchanges();
    plan_.peak_bytes = std::ranges::max(BytesHeld(false));
  }

 private:
  // By block. An output lives to the end.
  void FindLives() {
    lives_.assign(buffers_.size(), {});
    for (size_t now = 0; now < end_; ++now) {
      for (const int buffer : plan_.steps[now].buffers) {
        Life& life = lives_[buffers_[buffer].block < 0 ? buffer : buffers_[buffer].block];
        life = {std::min(life.first, now), now};
      }
    }
    for (const Plan::Result& result : plan_.results) lives_[result.buffer].last = end_;
  }

  // Makes each buffer name the block that it ends up in.
  void Settle() {
    for (Buffer& buffer : buffers_) {
      while (buffer.block >= 0 && buffers_[buffer.block].block >= 0) {
        buffer.offset += buffers_[buffer.block].offset;
        buffer.block = buffers_[buffer.block].block;
      }
    }
    FindLives();
  }

  // Each buffer lies in the first of those that it goes over in turn, which has the life of all.
  void ChainOverwrites() {
    const auto is_plain = [&](int one) { return buffers_[one].kind == Buffer::Kind::kTemporary; };
    const auto owner = [&](int one) { return buffers_[one].block < 0 ? one : buffers_[one].block; };
    for (size_t now = 0; now < end_; ++now) {
      const Step& step = plan_.steps[now];
      const auto* kernel = std::get_if<Kernel>(&step.work);
      if (kernel == nullptr) continue;
      for (const int fresh : step.written) {
        if (!is_plain(fresh) || lives_[fresh].first != now || lives_[fresh].last == now) continue;
        const auto old = std::ranges::find_if(step.buffers, [&](int one) {
          return is_plain(one) && lives_[one].first < now && lives_[owner(one)].last == now &&
                 buffers_[one].size_bytes == buffers_[fresh].size_bytes &&
                 MayOverwrite(*kernel, step.buffers, one, fresh);
        });
        if (old == step.buffers.end()) continue;
        buffers_[fresh].block = owner(*old);
        lives_[owner(*old)].last = lives_[fresh].last;
      }
    }
  }

  // The steps during which a run holds a block. With `handed_over`, the caller is taken to hold no
  // input of its own.
  Life Tenure(int index, bool handed_over) const {
    using enum Buffer::Kind;
    const Buffer& buffer = buffers_[index];
    const Life& life = lives_[index];
    if (buffer.block >= 0 || buffer.kind == kUnused) return {};
    if (buffer.kind == kSupplied && handed_over) return {0, life.last};
    if (buffer.input >= 0 || buffer.kind == kZeroed) return {0, end_};
    if (buffer.kind == kConstant) return life.empty() && life.last == 0 ? life : Life{0, end_};
    if (life.empty()) return buffer.kind == kResult ? Life{0, life.last} : life;
    if (!borrows_) return {0, end_};
    const bool may_wait = buffer.handed || buffer.kind == kGiven;
    return {may_wait ? life.first : std::min(life.first, plan_.first_write), life.last};
  }

  // By step, and after the last.
  std::vector<int64_t> BytesHeld(bool handed_over) const {
    std::vector<int64_t> bytes(end_ + 2);
    for (int i = 0; i < std::ssize(buffers_); ++i) {
      const Life tenure = Tenure(i, handed_over);
      if (tenure.empty()) continue;
      bytes[tenure.first] += buffers_[i].size_bytes;
      bytes[tenure.last + 1] -= buffers_[i].size_bytes;
    }
    std::partial_sum(bytes.begin(), bytes.end() - 1, bytes.begin());
    bytes.pop_back();
    return bytes;
  }

  // A block that is done with serves the next buffer of its size, unless holding it meanwhile
  // raises the peak. That saves the host an allocation, and on the CPU fresh pages.
  void ShareBlocks(std::vector<int> blocks) {
    std::vector<int64_t> held = BytesHeld(true);
    const int64_t peak = std::ranges::max(held);
    std::ranges::stable_sort(blocks, {}, [&](int block) { return lives_[block].first; });
    using Key = std::tuple<int64_t, Buffer::Kind, size_t>;  // ending in its last step
    std::multimap<Key, int> idle;
    for (const int block : blocks) {
      const Buffer& buffer = buffers_[block];
      const bool is_result = buffer.kind == Buffer::Kind::kResult;
      const Buffer::Kind kind = is_result ? Buffer::Kind::kTemporary : buffer.kind;
      const size_t first = lives_[block].first;
      const size_t earliest = first - std::min(first, kLongestIdleSteps);
      if (auto latest = idle.lower_bound({buffer.size_bytes, kind, first});
          latest != idle.begin() && (--latest)->first >= Key{buffer.size_bytes, kind, earliest}) {
        const std::span gap(held.begin() + std::get<size_t>(latest->first) + 1,
                            held.begin() + first);
        if (gap.empty() || std::ranges::max(gap) + buffer.size_bytes <= peak) {
          for (int64_t& bytes : gap) bytes += buffer.size_bytes;
          buffers_[idle.extract(latest).mapped()].block = block;
        }
      }
      if (!is_result) idle.emplace(Key{buffer.size_bytes, kind, lives_[block].last}, block);
    }
  }

  void AddExchanges() {
    plan_.exchanges.assign(end_ + 1, {});
    for (int i = 0; i < std::ssize(buffers_); ++i) {
      const Buffer& buffer = buffers_[i];
      const Life tenure = Tenure(i, borrows_);
      if (tenure.empty()) continue;
      const bool allocated = buffer.IsTemporary() || buffer.kind == Buffer::Kind::kResult;
      if (allocated) plan_.exchanges[tenure.first].acquired.push_back(i);
      if (tenure.last < end_) plan_.exchanges[tenure.last + 1].released.push_back(i);
    }
  }

  Plan& plan_;
  std::vector<Buffer>& buffers_;
  const size_t end_;
  const bool borrows_;
  std::vector<Life> lives_;
};

}  // namespace

bool MayOverwrite(const Kernel& kernel, const std::vector<int>& buffers, int old, int fresh) {
  const auto is = [&](const Access& access, int buffer) {
    return access.buffer >= 0 && buffers[access.buffer] == buffer;
  };
  const auto writes_fresh = [&](const Store& one) { return is(one.access, fresh); };
  if (kernel.num_passes > 1 || kernel.gate >= 0 ||
      std::ranges::count_if(kernel.stores, writes_fresh) != 1)
    return false;
  const Store& store = *std::ranges::find_if(kernel.stores, writes_fresh);
  if (kernel.Footprint(store.access, DType::kU8) != Product(kernel.dims)) return false;
  std::vector<bool> beneath(kernel.instrs.size());
  beneath[store.value] = true;
  bool reads_old = false;
  for (int i = static_cast<int>(beneath.size()); i-- > 0;) {
    const Instr& instr = kernel.instrs[i];
    for (const int operand : instr.operands) {
      if (beneath[i] && operand >= 0) beneath[operand] = true;
    }
    if (!is(instr.access, old)) continue;
    reads_old = true;
    // The CPU would copy it from where it lies, and perhaps after the store.
    const auto copies = [&](const Store& other) { return other.value == i && i != store.value; };
    if (!beneath[i] || instr.primitive != Primitive::kLoad ||
        instr.access.offset != store.access.offset ||
        instr.access.strides != store.access.strides ||
        SizeBytes(instr.dtype) != SizeBytes(kernel.instrs[store.value].dtype) ||
        std::ranges::any_of(kernel.stores, copies)) {
      return false;
    }
  }
  return reads_old;
}

void PlanMemory(Plan& plan, bool borrows) { MemoryPlanner(plan, borrows).Run(); }

}  // namespace graphopt
