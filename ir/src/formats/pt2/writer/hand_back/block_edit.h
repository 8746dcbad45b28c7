// The nodes of one graph or subgraph of the program, while some are replaced.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/src/formats/pt2/writer/hand_back/edits.h"
#include "ir/src/formats/pt2/writer/hand_back/original.h"
#include "ir/src/formats/pt2/writer/program.h"

namespace graphopt::pt2 {

class BlockEdit {
 public:
  // `call` is the one in `outer` whose body this is. The names in `pinned` must stay.
  BlockEdit(Original& original, const Original::Block& block, Edits& edits, Program& program,
            BlockEdit* outer, const Original::Call* call, std::set<std::string> pinned);

  // Whether the tensor has a name here, or in a block around this one.
  bool Sees(uint32_t tensor) const;
  // Makes it an operand of this block if it has to.
  const std::string& NameOf(uint32_t tensor);
  // For a new input of the whole graph.
  void Introduce(uint32_t tensor, const std::string& name);
  bool IsPinned(uint32_t tensor) { return pinned_.contains(own_names_.at(tensor)); }
  bool IsUsed(uint32_t tensor) { return used_.contains(own_names_.at(tensor)); }

  // The program's new nodes come next, with the metadata of `like`.
  void TakeNodes(const Original::Call* like);
  // The call comes next. Without `kept`, it only makes its results' names known.
  void Pass(const Original::Call& call, bool kept);
  // A result of the call that comes next is not computed, so nothing may come to use it.
  void Omit(uint32_t tensor) { omitted_.insert(own_names_.at(tensor)); }
  // A result that the original did not use may go, like one that has lost its users.
  void Release(uint32_t tensor) { used_.insert(own_names_.at(tensor)); }
  // A result of the call that comes next is now `name`. A `fresh` one takes the result's name.
  void Redefine(uint32_t tensor, const std::string& name, bool fresh);

  // Drops what has become dead, and what needs the `gone` inputs of the whole graph and is not
  // needed itself. Gives the names that are still used.
  std::set<std::string> Finish(const std::set<uint32_t>& gone);
  // After that: whether none of them was omitted.
  bool is_whole() const { return is_whole_; }

 private:
  struct Entry {
    JsonValue json;
    const Original::Call* call;  // null for a new node
  };

  void GiveAResult();
  const std::string& Renamed(const std::string& name) const;
  bool IsRead(const Original::Call& call, const std::set<std::string>& live) const;
  void DropOperands(const std::set<std::string>& live, const std::set<std::string>& doomed);
  void WriteTypes(const std::set<std::string>& dropped);

  Original& original_;
  const Original::Block& block_;
  Edits& edits_;
  Program& program_;
  BlockEdit* outer_;
  const Original::Call* call_;
  std::set<std::string> pinned_;
  std::set<std::string> used_;           // in the original, and the operands that were added
  std::set<std::string> computed_with_;  // those that more than a check of their type uses
  std::map<uint32_t, std::string> own_names_;
  std::set<uint32_t> defined_;
  std::map<std::string, std::string> renames_;
  std::set<std::string> new_names_;
  std::set<std::string> omitted_;
  bool is_whole_ = true;
  std::vector<Entry> entries_;
};

}  // namespace graphopt::pt2
