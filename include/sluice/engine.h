#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "sluice/error.h"
#include "sluice/export.h"
#include "sluice/options.h"

namespace sluice {

struct Request {
  std::vector<Token> prompt;
  SamplingParams params;
};

enum class FinishReason { kNone, kStop, kLength, kCancelled, kError };

// The output of one request: all of it from `Engine::generate`, the new part from a `Stream`.
struct Output {
  size_t index = 0;           // of the request in its batch
  std::vector<Token> tokens;  // a stop token is included
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;  // set with kError
};

// A batch of requests in progress. Destroying it cancels those that have not finished.
class SLUICE_API Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // Waits until a request has new tokens or has finished. Empty after a timeout, or when done.
  std::vector<Output> next(std::chrono::milliseconds timeout = std::chrono::hours(24));
  // Whether `next` has reported the finish of every request.
  bool done() const;
  void cancel(size_t index);

 private:
  friend class Engine;
  struct Impl;
  explicit Stream(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// Called on the loading thread with the bytes of weights done and in all. May throw to give up.
using LoadProgress = std::function<void(int64_t done, int64_t total)>;

// A loaded model and the thread that runs it. Any thread may call the methods; concurrent
// requests share steps. Destroying the engine cancels the streams that are still open.
class SLUICE_API Engine {
 public:
  explicit Engine(const std::filesystem::path& model, const EngineOptions& options = {},
                  const LoadProgress& progress = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // Starts all the requests, or throws RequestError and starts none.
  Stream submit(std::vector<Request> requests);
  // Runs the requests to their end. One that fails on the way has `kError`; the rest go on.
  std::vector<Output> generate(std::vector<Request> requests);
  // The logits after each token: [tokens, vocab_size]. `poll` is called several times a second
  // during the wait, and may throw to give up.
  std::vector<float> logits(const std::vector<Token>& tokens,
                            const std::function<void()>& poll = {});
  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();

  int vocab_size() const;
  int max_model_len() const;
  std::string plan_json() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// What an Engine would run and why, from the model's configs and tensor headers alone. A folder
// with no weights gives an estimate. Throws what the Engine would throw before it reads weights.
SLUICE_API std::string plan_json(const std::filesystem::path& model,
                                 const EngineOptions& options = {});

}  // namespace sluice
