// The page is a fixed template. All that comes from a user enters it as JSON, which its script
// shows as text.
#include "runtime/internal/page.h"

#include <map>

#include "absl/strings/str_replace.h"
#include "ir/internal/support/json.h"

namespace graphopt {

std::string FillPage(const JsonWriter& data) {
  const std::map<std::string_view, const char*> parts = {
#include "page.inc"
  };
  const std::string script = Cat(parts.at("audit.js"), parts.at("page.js"));
  // Without a '<', nothing in the data can end its script element.
  const std::string text = absl::StrReplaceAll(data.text(), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(
      parts.at("page.html"),
      {{"/*STYLE*/", parts.at("page.css")}, {"/*SCRIPT*/", script}, {"/*DATA*/", text}});
}

}  // namespace graphopt
