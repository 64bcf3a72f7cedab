// Capturing a stream's work as a graph, replacing groups of its tasks, and running it.
#include <algorithm>

#include "core/stream.h"

#define CAPTURE_RULE(...) STAND_IN_EXPECT(kRuntimeCaptured, "a capture needs", __VA_ARGS__)

namespace stand_in {
namespace {

// Runs `body` on the stream's capture, as a C function.
Status on_capture(const char* function, void* stream, const std::function<void(Capture&)>& body) {
  return entry(function, kRuntimeUnsupported, [&] { body(Stream::current(stream)->capture); });
}

}  // namespace

CANN_API Status aclmdlRICaptureBegin(void* stream, int mode) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    constexpr int kRelaxed = 2;  // the others also forbid allocating
    STAND_IN_EXPECT(kRuntimeUnsupported, "not modelled unless", mode == kRelaxed);
    CAPTURE_RULE(!capture.graph && !capture.group);
    capture.graph = std::make_shared<Graph>();
  });
}

CANN_API Status aclmdlRICaptureEnd(void* stream, void** graph) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    const Capture ended = std::exchange(capture, {});
    CAPTURE_RULE(ended.graph && !ended.group && !ended.is_spoilt);
    *graph = issue(Graph::kName, ended.graph);
  });
}

CANN_API Status aclmdlRICaptureTaskGrpBegin(void* stream) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    CAPTURE_RULE(capture.graph && !capture.group);
    capture.group = std::make_shared<TaskGroup>();
    capture.group->graph = capture.graph;
    capture.group->first = capture.graph->tasks.size();
  });
}

CANN_API Status aclmdlRICaptureTaskGrpEnd(void* stream, void** handle) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    CAPTURE_RULE(capture.graph && capture.group);
    const auto group = std::exchange(capture.group, nullptr);
    for (size_t i = group->first; i < capture.graph->tasks.size(); ++i)
      group->names.push_back(capture.graph->tasks[i].name);
    *handle = issue(TaskGroup::kName, group);
    capture.graph->groups.push_back(*handle);
  });
}

CANN_API Status aclmdlRICaptureTaskUpdateBegin(void* stream, void* handle) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    CAPTURE_RULE(!capture.graph && !capture.group);
    capture.group = look_up<TaskGroup>(handle, kRuntimeInvalidParameter);
  });
}

// The graph changes in the stream's order.
CANN_API Status aclmdlRICaptureTaskUpdateEnd(void* stream) {
  return on_capture(__func__, stream, [&](Capture& capture) {
    CAPTURE_RULE(!capture.graph && capture.group);
    const Capture ended = std::exchange(capture, {});
    const bool same_tasks = std::ranges::equal(ended.update, ended.group->names, {}, &Task::name);
    CAPTURE_RULE(same_tasks);
    Stream::current(stream)->enqueue({"patch", [ended, graph = ended.group->graph.lock()] {
                                        std::ranges::copy(ended.update,
                                                          &graph->tasks[ended.group->first]);
                                      }});
  });
}

CANN_API Status aclmdlRIExecuteAsync(void* handle, void* stream) {
  return on_capture(__func__, stream, [&](const Capture& capture) {
    CAPTURE_RULE(!capture.graph && !capture.group);
    const auto graph = look_up<Graph>(handle, kRuntimeInvalidParameter);
    const auto run = [handle] {
      for (const Task& task : look_up<Graph>(handle, kKernelFault)->tasks) {
        log_event("replayed." + task.name);
        task.run();
      }
    };
    Stream::current(stream)->enqueue(
        {"graph", run, std::ranges::any_of(graph->tasks, &Task::involves_peers)});
  });
}

CANN_API Status aclmdlRIDestroy(void* graph) {
  return entry(__func__, kRuntimeInvalidParameter, [&] {
    look_up<Graph>(graph, kRuntimeInvalidParameter);
    retire(graph);
  });
}

}  // namespace stand_in
