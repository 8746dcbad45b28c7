// Changing the JSON of a program in place.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/internal/support/json.h"

namespace graphopt::pt2 {

// What the reader has taken is well formed, but may lack a member, and then that reads as null.
class Edits {
 public:
  explicit Edits(JsonDocument& document) : document_(document) {}

  // `json` is the writer's own.
  JsonValue Parse(std::string_view json);
  JsonValue Copy(const JsonValue& value) { return {value, document_.GetAllocator()}; }
  JsonValue Text(std::string_view text);
  // Replaces or adds a member.
  void Set(JsonValue& object, std::string_view key, JsonValue value);
  // Adds a member without looking for an old one, which takes linear time.
  void Add(JsonValue& object, std::string_view key, JsonValue value);
  void Push(JsonValue& list, JsonValue item) { list.PushBack(item, document_.GetAllocator()); }
  std::string Print() const;

 private:
  JsonDocument& document_;
};

// A member that the reader has required.
JsonValue& Member(JsonValue& object, std::string_view key);
std::string TextOf(const Json& text);
std::vector<Json> ItemsIn(const Json& list);

// Visits the name of each tensor or number in some arguments, but not in their subgraphs.
void ForEachName(JsonValue& arguments, const std::function<void(JsonValue&)>& visit);
std::vector<std::string> NamesIn(const Json& arguments);

}  // namespace graphopt::pt2
