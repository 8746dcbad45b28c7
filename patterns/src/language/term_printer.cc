#include "patterns/src/language/term_printer.h"

#include <map>
#include <vector>

#include "ir/internal/support/lexer.h"
#include "ir/internal/support/status.h"

namespace graphopt {

class TermPrinter {
 public:
  std::string Patterns(const Terms& terms) {
    matching_ = true;
    return List(terms);
  }

  // The 'let' statements, and then 'replace'.
  std::string Replacement(const Terms& terms) {
    matching_ = false;
    const std::string values = List(terms);
    return Cat(lets_, "  replace ", values);
  }

 private:
  std::string List(const Terms& terms) {
    std::vector<std::string> parts;
    parts.reserve(terms.size());
    for (const Term& term : terms) parts.push_back(Print(term));
    return Join(parts);
  }

  // A call gets a name where it first appears, and goes by that name afterwards.
  std::string Print(const Term& term) {
    const Term::Parts& parts = *term.parts_;
    if (const auto named = names_.find(&parts); named != names_.end()) return named->second;
    std::string text;
    switch (parts.kind) {
      case Term::Kind::kConstant: return parts.text;
      case Term::Kind::kName: return SpellName(parts.text);
      case Term::Kind::kList: return Cat("[", List(parts.children), "]");
      case Term::Kind::kCall: text = Call(parts); break;
      case Term::Kind::kResult:
        // A pattern's name stands for one result, so each result spells out its call.
        text = Cat(matching_ ? Call(*parts.children[0].parts_) : Print(parts.children[0]), "[",
                   parts.text, "]");
    }
    std::string name = names_[&parts] = Cat("_", names_.size() + 1);
    if (matching_) return Cat(text, " as ", name);
    Append(lets_, "  let ", name, " = ", text, "\n");
    return name;
  }

  std::string Call(const Term::Parts& call) {
    return Cat(SpellName(call.text), "(", List(call.children), ")");
  }

  bool matching_ = true;
  std::map<const Term::Parts*, std::string> names_;
  std::string lets_;
};

std::string RuleText(const RuleInfo& info, const Terms& search, const Terms& replace) {
  TermPrinter printer;
  std::string text =
      Cat("phase ", Join(info.phases), "\nrule ", SpellName(info.name), " ", info.numerics,
          info.shared ? " shared" : "", info.respells ? " respells" : "", " priority ",
          info.priority, " {\n  match ", printer.Patterns(search), "\n");
  Append(text, printer.Replacement(replace), "\n}");
  return text;
}

}  // namespace graphopt
