#include "runtime/src/fuser/writes.h"

#include <algorithm>
#include <map>

#include "runtime/src/fuser/kernel_builder.h"
#include "runtime/src/plan/memory.h"

namespace graphopt {
namespace {

class WriteOrderer {
 public:
  WriteOrderer(const Job& job, TaskList& list, std::vector<std::vector<int>>& reads)
      : job_(job), list_(list), reads_(reads), readers_(list.buffers.size()) {
    for (int task = 0; task < std::ssize(reads); ++task) {
      for (const int buffer : reads[task]) readers_[buffer].push_back(task);
    }
  }

  void Run() {
    std::map<int, std::vector<int>> chains;  // by input
    ForEachWrite([&](int input, int buffer) { chains[input] = ChainTo(input, buffer); });
    const std::vector<bool> checked = Ancestors({list_.verdict});
    for (const auto& [input, updates] : chains) {
      if (std::ranges::any_of(updates, [&](int update) { return checked[update]; })) continue;
      for (const int update : updates) WriteInPlace(input, update);
    }
    waits_.clear();

    const std::vector<bool> awaited = Ancestors({list_.verdict, list_.last_host_call});
    ForEachWrite([&](int /*input*/, int buffer) {
      if (list_.buffers[buffer].kind != Buffer::Kind::kTemporary) return;
      for (const int writer : list_.writers[buffer]) {
        // A reduction that waited would have to read its operand again.
        if (awaited[writer] || list_.tasks[writer].reduction) continue;
        for (const int before : {list_.verdict, list_.last_host_call}) {
          if (before >= 0) list_.tasks[writer].after.push_back(before);
        }
      }
    });
  }

 private:
  template <typename F>
  void ForEachWrite(const F& visit) const {
    for (size_t i = 0; i < list_.results.size(); ++i) {
      if (const int input = job_.interface.results[i].written_to; input >= 0)
        visit(input, list_.results[i]);
    }
  }

  // The updates that lead from an input to `buffer`, the latest first, or none unless all can be
  // made in place. Readers that come earlier in the list can be waited for without a cycle.
  std::vector<int> ChainTo(int input, int buffer) {
    std::vector<int> updates;
    std::map<int, std::vector<int>> waits;
    while (buffer != input) {
      const std::vector<int>& writers = list_.writers[buffer];
      if (list_.buffers[buffer].kind != Buffer::Kind::kTemporary || writers.size() != 2) return {};
      const int old = list_.tasks[writers[0]].carries;
      if (old < 0) return {};
      const int update = updates.emplace_back(writers[1]);
      std::vector<int>& earlier = waits[update];
      if (!list_.writers[old].empty()) earlier.push_back(list_.writers[old].back());
      for (const int reader : readers_[old]) {
        if (reader > update || (reader == update && !ReadsOnlyWhatItWrites(update, old))) return {};
        if (reader != update && reader != writers[0]) earlier.push_back(reader);
      }
      buffer = old;
    }
    waits_.merge(waits);
    return updates;
  }

  bool ReadsOnlyWhatItWrites(int update, int old) const {
    const Task& task = list_.tasks[update];
    if (task.work) return false;
    const auto built = BuildKernel(job_.graph, list_, std::array{update}).built;
    return built && MayOverwrite(built->kernel, built->buffers, old, task.buffers[0]);
  }

  // By task: whether one of `stack` needs it, also by way of the waits that are being considered.
  std::vector<bool> Ancestors(std::vector<int> stack) const {
    std::vector<bool> reached(list_.tasks.size());
    const auto push = [&](const std::vector<int>& tasks) {
      stack.insert(stack.end(), tasks.begin(), tasks.end());
    };
    while (!stack.empty()) {
      const int task = stack.back();
      stack.pop_back();
      if (task < 0 || reached[task]) continue;
      reached[task] = true;
      push(list_.tasks[task].after);
      if (const auto waits = waits_.find(task); waits != waits_.end()) push(waits->second);
      for (const int buffer : reads_[task]) push(list_.writers[buffer]);
    }
    return reached;
  }

  void WriteInPlace(int input, int update) {
    Task& task = list_.tasks[update];
    const int buffer = task.buffers[0];
    reads_[list_.writers[buffer][0]].clear();
    list_.writers[buffer] = {update};
    list_.buffers[buffer].kind = Buffer::Kind::kInPlace;
    list_.buffers[buffer].input = input;
    task.after = waits_.at(update);
    if (list_.verdict >= 0) task.after.push_back(list_.verdict);
  }

  const Job& job_;
  TaskList& list_;
  std::vector<std::vector<int>>& reads_;
  std::vector<std::vector<int>> readers_;  // by buffer: tasks
  std::map<int, std::vector<int>> waits_;  // by update, were it made in place
};

}  // namespace

void OrderWrites(const Job& job, TaskList& list, std::vector<std::vector<int>>& reads) {
  WriteOrderer(job, list, reads).Run();
}

}  // namespace graphopt
