#include "emulation/stream.h"

#include <chrono>
#include <cstring>
#include <memory>
#include <utility>

#include "base/text.h"
#include "emulation/device.h"
#include "emulation/memory.h"
#include "emulation/overlap.h"

namespace emulation = sluice::emulation;

// An event may outlive its stream.
struct CUstream_st {
  std::shared_ptr<emulation::Stream> stream = std::make_shared<emulation::Stream>();
};

struct CUevent_st {
  std::shared_ptr<emulation::Stream> stream;
  uint64_t position = 0;
  std::chrono::steady_clock::time_point time;
};

struct CUgraph_st {
  std::vector<emulation::Stream::Work> work;
};

struct CUgraphExec_st : CUgraph_st {};

namespace sluice::emulation {
namespace {

thread_local int captures = 0;
thread_local int64_t launched_graphs = 0;
thread_local CUstream_st default_stream;

}  // namespace

cudaError_t Stream::submit(Work work) {
  if (!captured_) return work(*this);
  captured_->push_back(std::move(work));
  return cudaSuccess;
}

void Stream::begin_capture() {
  captured_.emplace();
  ++captures;
}

std::vector<Stream::Work> Stream::end_capture() {
  --captures;
  return *std::exchange(captured_, std::nullopt);
}

void Stream::copy(void* to, const void* from, size_t bytes) {
  const auto* source = static_cast<const char*>(from);
  if (space_of(to, bytes) == Space::kPinned) {
    transfers_.push_back({to, nullptr, {source, source + bytes}});
    std::memset(to, kPoison, bytes);
    return;
  }
  if (space_of(from, bytes) == Space::kPinned)
    transfers_.push_back({nullptr, from, {source, source + bytes}});
  std::memcpy(to, from, bytes);
}

cudaError_t Stream::wait_until(uint64_t end) {
  cudaError_t status = cudaSuccess;
  for (; settled_ < end; ++settled_, transfers_.pop_front()) {
    const auto& [download_to, uploaded_from, bytes] = transfers_.front();
    if (space_of(download_to ? download_to : uploaded_from, bytes.size()) != Space::kPinned)
      continue;  // freed since, which waits for the device
    if (download_to != nullptr) {
      std::memcpy(download_to, bytes.data(), bytes.size());
    } else if (std::memcmp(uploaded_from, bytes.data(), bytes.size()) != 0) {
      status =
          fail(cudaErrorInvalidValue, "pinned memory changed while a copy could be reading it");
    }
  }
  return status;
}

Stream& stream_of(cudaStream_t handle) { return *(handle ? handle : &default_stream)->stream; }

int64_t graph_launches() { return launched_graphs; }

cudaError_t require_no_capture(const char* call) {
  if (captures == 0) return cudaSuccess;
  return fail(cudaErrorStreamCaptureUnsupported, concat(call, " is not allowed during a capture"));
}

}  // namespace sluice::emulation

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (stream->stream->capturing()) stream->stream->end_capture();
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) {
  return emulation::require_no_capture(__func__);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = emulation::require_no_capture(__func__)) return error;
  emulation::note_stream_drained();
  emulation::Stream& queue = emulation::stream_of(stream);
  return queue.wait_until(queue.position());
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr || stream->stream->capturing())
    return emulation::fail(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  stream->stream->begin_capture();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!emulation::stream_of(stream).capturing())
    return emulation::fail(cudaErrorInvalidValue, "this stream is not capturing");
  *graph = new CUgraph_st{stream->stream->end_capture()};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ++emulation::launched_graphs;
  for (const emulation::Stream::Work& work : executable->work) {
    if (const cudaError_t error = emulation::stream_of(stream).submit(work)) return error;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return cudaEventCreate(event);
}

// A captured event only orders streams, and the host cannot wait for it.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto& queue = (stream ? stream : &emulation::default_stream)->stream;
  if (queue->capturing())
    return emulation::fail(cudaErrorStreamCaptureUnsupported, "captured events are not emulated");
  *event = {queue, queue->position(), std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t /*event*/) {
  return emulation::require_no_capture(__func__);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (const cudaError_t error = emulation::require_no_capture(__func__)) return error;
  return event->stream ? event->stream->wait_until(event->position) : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->stream || !end->stream)
    return emulation::fail(cudaErrorInvalidValue, "an event has not been recorded");
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
