#include "ir/src/formats/pt2/writer/hand_back/edits.h"

#include <vector>

namespace graphopt::pt2 {

JsonValue Edits::Parse(std::string_view json) {
  JsonDocument parsed;
  GO_CHECK(ParseJson(json, parsed).ok());
  return Copy(parsed);
}

JsonValue Edits::Text(std::string_view text) {
  return {text.data(), static_cast<rapidjson::SizeType>(text.size()), document_.GetAllocator()};
}

void Edits::Add(JsonValue& object, std::string_view key, JsonValue value) {
  if (!object.IsObject()) object.SetObject();
  JsonValue name = Text(key);
  object.AddMember(name, value, document_.GetAllocator());
}

void Edits::Set(JsonValue& object, std::string_view key, JsonValue value) {
  if (Json(&object)[key].raw() == nullptr) return Add(object, key, std::move(value));
  Member(object, key) = value;
}

std::string Edits::Print() const {
  JsonBuffer buffer;
  JsonOutput<rapidjson::kWriteNanAndInfFlag> writer(buffer);
  document_.Accept(writer);
  return {buffer.GetString(), buffer.GetSize()};
}

JsonValue& Member(JsonValue& object, std::string_view key) {
  const JsonValue* member = Json(&object)[key].raw();
  GO_CHECK(member != nullptr);
  return *const_cast<JsonValue*>(member);
}

std::string TextOf(const Json& text) { return std::string(text.String().value_or("")); }

std::vector<Json> ItemsIn(const Json& list) { return list.Items().value_or(std::vector<Json>{}); }

void ForEachName(JsonValue& arguments, const std::function<void(JsonValue&)>& visit) {
  for (std::vector<JsonValue*> pending = {&arguments}; !pending.empty();) {
    JsonValue& value = *pending.back();
    pending.pop_back();
    for (rapidjson::SizeType i = value.IsArray() ? value.Size() : 0; i-- > 0;)
      pending.push_back(&value[i]);
    if (!value.IsObject()) continue;
    // An argument of a call has its parameter's name beside it.
    const bool is_labelled = value.HasMember("arg");
    for (auto& [key, held] : value.GetObject()) {
      if (held.IsString() && (key == "as_name" || (key == "name" && !is_labelled))) visit(held);
      if (key != "as_graph") pending.push_back(&held);
    }
  }
}

std::vector<std::string> NamesIn(const Json& arguments) {
  std::vector<std::string> names;
  if (!arguments) return names;
  ForEachName(*const_cast<JsonValue*>(arguments.raw()),
              [&](JsonValue& name) { names.push_back(TextOf(Json(&name))); });
  return names;
}

}  // namespace graphopt::pt2
