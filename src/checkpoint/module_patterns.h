#pragma once

#include <regex.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/json_file.h"

namespace sluice {

// The modules that a list in a quantisation config names. They serve only for estimates, so an
// entry that POSIX cannot read, or that could take long to match, names nothing.
class ModulePatterns {
 public:
  // Entries are paths, "Linear" for every module, or "re:" and an expression. Null adds nothing.
  void add_list(const Json* list);
  // It may hold the wildcard `*`.
  void add_path(const std::string& path);
  // It must match from the start of a path.
  void add_expression(std::string expression);
  void add_all() { all_ = true; }

  bool matches(const std::string& module) const;

 private:
  bool all_ = false;
  std::set<std::string> paths_;
  std::vector<std::string> wildcards_;
  std::vector<std::shared_ptr<regex_t>> expressions_;
};

}  // namespace sluice
