#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/error.h"
#include "sluice/export.h"
#include "sluice/image.h"
#include "sluice/options.h"

namespace sluice {

// How a model marks its thinking. The prefix cache expects prompts to part at `start`.
struct Thinking {
  Token start = 0;
  Token end = 0;
  bool open = false;  // whether the prompt ends inside it; if not, a first token `start` opens it
  std::optional<int> budget = {};  // after this many tokens come `before_end` and `end`
  std::vector<Token> before_end = {};
};

struct Request {
  std::vector<Token> prompt;
  SamplingParams params;
  std::optional<Thinking> thinking = {};
  // Outside thinking, each token waits for `Stream::allow`. Inside, a stop token becomes `end`.
  bool guided = false;
  // Whether someone waits for each token, so that `inter_token_latency_ms` applies.
  bool interactive = true;
  // After `Stream::allow_any`, a guided request next waits once it has generated one of these.
  std::vector<Token> grammar_triggers = {};
  // Requests share a cached prefix only if their salts are equal.
  uint64_t cache_salt = 0;
  std::vector<PromptImage> images = {};  // in the order of their offsets
  int priority = 0;                      // of those that wait, the lowest starts first
};

struct Logprobs {
  float logprob = 0;
  std::vector<TokenLogprob> top;  // the best first
};

enum class FinishReason { kNone, kStop, kLength, kCancelled, kError };

// The output of one request: all of it from `Engine::generate`, the new part from a `Stream`.
struct Output {
  size_t index = 0;           // of the request in its batch
  std::vector<Token> tokens;  // a stop token is included
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;  // set with kError; the engine's fault if `EngineStats::failure` is set

  std::vector<Logprobs> logprobs;         // of `tokens`
  std::vector<Logprobs> prompt_logprobs;  // of all but the first; they come with the first token
  int cached_tokens = 0;                  // of the prompt, which were not computed
  int matched_tokens = 0;                 // where the prompt left the cache
  double queue_seconds = 0;               // from its submission until it first ran
  bool wants_mask = false;                // the request is guided, and waits for `Stream::allow`
  std::vector<Token> drafts;              // with that: the engine's guess at what follows,
  int max_drafts = 0;                     // and how many guesses `Stream::allow` may give back
};

// Of all ranks together. Totals are since loading.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  int64_t steps = 0;
  double step_seconds = 0;  // how long the present step has run
  int64_t computed_tokens = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t restored_tokens = 0;  // in prefixes that were read from `cache_dir`
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t encoded_images = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // of those
  // With experts on disk: how often rank 0's steps needed an expert, and had to read it.
  int64_t expert_uses = 0;
  int64_t expert_reads = 0;
  // KV pages and state slots: all, those that sequences hold, and those that only the cache does.
  int64_t pages = 0;
  int64_t used_pages = 0;
  int64_t cached_pages = 0;
  int64_t slots = 0;
  int64_t used_slots = 0;
  int64_t cached_slots = 0;
  int64_t rank_restarts = 0;  // how often a lost rank has been replaced
  std::string recovering;     // what was lost, while that goes on; requests wait meanwhile
  std::string failure;        // what has stopped the engine for good, if anything
};

// A batch of requests in progress. Destroying it cancels those that have not finished.
class SLUICE_API Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // Waits until a request has new tokens, wants a mask or has finished. Empty after a timeout, or
  // when done.
  std::vector<Output> next(std::chrono::milliseconds timeout = std::chrono::hours(24));
  // Whether `next` has reported the finish of every request.
  bool done() const;
  void cancel(size_t index);
  // Answers `wants_mask`. Bit t % 32 of word t / 32 allows token t; a short mask forbids the rest.
  void allow(size_t index, std::span<const uint32_t> mask);
  // The same, and the step also verifies `drafts`, which the grammar allows or forces in turn.
  // There is one mask for the next token and one for after each draft, all of one length.
  void allow(size_t index, std::span<const uint32_t> masks, std::span<const Token> drafts);
  // Also answers `wants_mask`: the request runs unguided up to one of its `grammar_triggers`.
  void allow_any(size_t index);

  // Only the engine can make one.
  struct Impl;
  explicit Stream(std::unique_ptr<Impl> impl);

 private:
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
  // `on_output` is called whenever `Stream::next` has something new, on any thread. It must be
  // quick, and must not call the engine or its streams.
  Stream submit(std::vector<Request> requests, const std::function<void()>& on_output = {});
  // Runs the requests, which cannot be guided, to their end. One that fails on the way has
  // `kError`; the rest go on. If the engine stops for good, this and `logits` throw DeviceError.
  std::vector<Output> generate(std::vector<Request> requests);
  // The logits after each token: [tokens, vocab_size]. `poll` is called several times a second
  // during the wait, and may throw to give up.
  std::vector<float> logits(const std::vector<Token>& tokens,
                            const std::function<void()>& poll = {},
                            const std::vector<PromptImage>& images = {});
  // Tokens routed to each expert since loading, on all ranks: [MoE layers, experts].
  std::vector<std::vector<int64_t>> expert_load();

  EngineStats stats() const;
  int vocab_size() const;
  int max_model_len() const;
  std::string plan_json() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// What an Engine would run and why, from the model's configs and tensor headers alone. A folder
// with no weights, or a GGUF file's header alone, gives an estimate, even of a model that is too
// large. Otherwise it throws what the Engine would throw before it reads weights.
SLUICE_API std::string plan_json(const std::filesystem::path& model,
                                 const EngineOptions& options = {});

}  // namespace sluice
