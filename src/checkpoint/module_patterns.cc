#include "checkpoint/module_patterns.h"

#include <fnmatch.h>

#include <algorithm>

#include "checkpoint/tensor_names.h"

namespace sluice {

void ModulePatterns::add_list(const Json* list) {
  if (list == nullptr || !list->is_array()) return;
  for (const Json& entry : *list) {
    if (!entry.is_string()) continue;
    const auto text = entry.get<std::string>();
    if (text == "Linear") {
      add_all();
    } else if (text.starts_with("re:")) {
      add_expression(text.substr(3));
    } else {
      add_path(text);
    }
  }
}

void ModulePatterns::add_path(const std::string& path) {
  if (path.find('*') != std::string::npos) {
    wildcards_.push_back(path);
  } else {
    paths_.insert(published_name(path, /*nested=*/true));
  }
}

void ModulePatterns::add_expression(std::string expression) {
  constexpr size_t kLongest = 256;
  constexpr size_t kMax = 256;
  if (expression.size() > kLongest || expressions_.size() == kMax) return;
  for (size_t at = 0; at + 1 < expression.size(); ++at) {
    const char next = expression[at + 1];
    const bool refers_back = expression[at] == '\\' && next >= '1' && next <= '9';
    const bool multiplies = next == '{' || (next == '+' && expression[at] != ']' &&
                                            expression[at] != '.' && expression[at] != 'w');
    if (refers_back || multiplies) return;
    if (expression[at] == '\\' && next == 'd') expression.replace(at, 2, "[0-9]");
  }
  auto compiled = std::make_unique<regex_t>();
  if (regcomp(compiled.get(), ("^(" + expression + ')').c_str(), REG_EXTENDED | REG_NOSUB) != 0)
    return;
  expressions_.emplace_back(compiled.release(), [](regex_t* finished) {
    regfree(finished);
    delete finished;
  });
}

bool ModulePatterns::matches(const std::string& module) const {
  if (all_) return true;
  // A path also names the modules inside it.
  for (size_t end = module.size(); end != std::string::npos && end > 0;
       end = module.rfind('.', end - 1)) {
    if (paths_.contains(module.substr(0, end))) return true;
  }
  for (const std::string& wildcard : wildcards_) {
    if (fnmatch(wildcard.c_str(), module.c_str(), 0) == 0) return true;
  }
  return std::ranges::any_of(expressions_, [&](const std::shared_ptr<regex_t>& expression) {
    return regexec(expression.get(), module.c_str(), 0, nullptr, 0) == 0;
  });
}

}  // namespace sluice
