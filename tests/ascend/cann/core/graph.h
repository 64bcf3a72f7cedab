#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/handles.h"

namespace stand_in {

struct Task {
  std::string name;
  std::function<void()> run;
  bool involves_peers = false;
};

// Captured tasks, with the addresses and host arguments that they had then.
struct Graph : Object {
  static constexpr const char* kName = "graph";

  ~Graph() override {
    for (const void* group : groups) retire(group);
  }

  std::vector<Task> tasks;
  std::vector<const void*> groups;
};

// Tasks of a graph that an update replaces.
struct TaskGroup : Object {
  static constexpr const char* kName = "task_group";

  std::weak_ptr<Graph> graph;
  size_t first = 0;
  std::vector<std::string> names;
};

}  // namespace stand_in
