// The HTML report.
#pragma once

#include <string>

namespace graphopt {

class JsonWriter;

// The page has a tab for each part that the data has. page.js says which those are.
std::string FillPage(const JsonWriter& data);

}  // namespace graphopt
