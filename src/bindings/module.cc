// The module sluice._core: the C++ API, name for name.

// GCC 12 takes nanobind's empty optional arguments for uninitialised ones.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/host.h"
#include "base/numbers.h"
#include "bindings/moe.h"
#include "bindings/output_notifier.h"
#include "checkpoint/gguf/config.h"
#include "convert/quantize.h"
#include "diagnostics/benchmark.h"
#include "diagnostics/selftest.h"
#include "executor/launcher.h"
#include "sluice/engine.h"
#include "sluice/placement.h"

namespace sluice::bindings {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Messages quote file and tensor names, which can hold any bytes.
nb::str decode(std::string_view text) {
  return nb::str(nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "backslashreplace"));
}

void set_error(const char* type, std::string_view message) {
  const nb::object error_class = nb::module_::import_("sluice.errors").attr(type);
  PyErr_SetObject(error_class.ptr(), decode(message).ptr());
}

void translate_exception(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const CheckpointError& error) {
    set_error("CheckpointError", error.what());
  } catch (const PlanError& error) {
    set_error("PlanError", error.what());
  } catch (const QueueFullError& error) {
    set_error("QueueFullError", error.what());
  } catch (const RequestError& error) {
    set_error("RequestError", error.what());
  } catch (const DeviceError& error) {
    set_error("DeviceError", error.what());
  } catch (const Error& error) {
    set_error("Error", error.what());
  } catch (const std::system_error& error) {
    set_error("Error", error.what());
  } catch (const std::bad_alloc&) {
    set_error("DeviceError", "out of memory");
  }
}

// Runs Python's signal handlers, and throws what they raise.
void check_signals() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// An Engine that one Python thread may close while others are inside it. The GIL guards `engine_`.
class ClosableEngine {
 public:
  ClosableEngine(const std::filesystem::path& model, const EngineOptions& options,
                 const LoadProgress& progress) {
    // Python runs its signal handlers in each call of `progress`, so Ctrl-C ends a load there.
    const nb::gil_scoped_release unlocked;
    engine_ = std::make_shared<Engine>(model, options, progress);
  }

  Stream submit(std::vector<Request> requests, const OutputNotifier* notifier, int64_t key) const {
    const auto engine = open();
    const auto on_output = notifier != nullptr ? notifier->callback_for(key) : nullptr;
    const nb::gil_scoped_release unlocked;
    return engine->submit(std::move(requests), on_output);
  }

  nb::ndarray<nb::numpy, float, nb::ndim<2>> logits(const std::vector<Token>& tokens,
                                                    const std::vector<PromptImage>& images) const {
    const auto engine = open();
    const size_t columns = engine->vocab_size();
    auto values = std::make_unique<std::vector<float>>();
    {
      const nb::gil_scoped_release unlocked;
      *values = engine->logits(tokens, check_signals, images);
    }
    float* data = values->data();
    const nb::capsule owner(values.release(), [](void* vector) noexcept {
      delete static_cast<std::vector<float>*>(vector);
    });
    return {data, {tokens.size(), columns}, owner};
  }

  std::vector<std::vector<int64_t>> expert_load() const {
    const auto engine = open();
    const nb::gil_scoped_release unlocked;
    return engine->expert_load();
  }

  EngineStats stats() const { return open()->stats(); }
  int max_model_len() const { return open()->max_model_len(); }
  int vocab_size() const { return open()->vocab_size(); }
  std::string plan_json() const { return open()->plan_json(); }

  void close() {
    auto engine = std::move(engine_);
    const nb::gil_scoped_release unlocked;
    engine.reset();
  }

 private:
  std::shared_ptr<Engine> open() const {
    if (!engine_) throw Error("the model has been closed");
    return engine_;
  }

  std::shared_ptr<Engine> engine_;
};

void bind_options(nb::module_& module) {
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("device", &EngineOptions::device)
      .def_rw("threads", &EngineOptions::threads)
      .def_rw("quantize", &EngineOptions::quantize)
      .def_rw("cache_memory", &EngineOptions::cache_memory)
      .def_rw("max_model_len", &EngineOptions::max_model_len)
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens)
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching)
      .def_rw("inter_token_latency_ms", &EngineOptions::inter_token_latency_ms)
      .def_rw("max_queued_requests", &EngineOptions::max_queued_requests)
      .def_rw("num_speculative_tokens", &EngineOptions::num_speculative_tokens)
      .def_rw("ep_size", &EngineOptions::ep_size)
      .def_rw("tp_size", &EngineOptions::tp_size)
      .def_rw("moe", &EngineOptions::moe)
      .def_rw("dispatch_mode", &EngineOptions::dispatch_mode)
      .def_rw("dispatch_dtype", &EngineOptions::dispatch_dtype)
      .def_rw("expert_placement", &EngineOptions::expert_placement)
      .def_rw("hf_overrides", &EngineOptions::hf_overrides)
      .def_rw("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization)
      .def_rw("enforce_eager", &EngineOptions::enforce_eager)
      .def_rw("overlap_launches", &EngineOptions::overlap_launches)
      .def_rw("async_scheduling", &EngineOptions::async_scheduling)
      .def_rw("custom_kernels", &EngineOptions::custom_kernels)
      .def_rw("language_model_only", &EngineOptions::language_model_only)
      .def_rw("cache_dir", &EngineOptions::cache_dir)
      .def_rw("cache_dir_size", &EngineOptions::cache_dir_size)
      .def_rw("expert_device", &EngineOptions::expert_device)
      .def_rw("expert_memory", &EngineOptions::expert_memory)
      .def_rw("ngram_table", &EngineOptions::ngram_table)
      .def_rw("max_image_pixels", &EngineOptions::max_image_pixels)
      .def_rw("device_memory", &EngineOptions::device_memory)
      .def_rw("device_bandwidth", &EngineOptions::device_bandwidth);

  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("seed", &SamplingParams::seed)
      .def_rw("max_tokens", &SamplingParams::max_tokens)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("logprobs", &SamplingParams::logprobs)
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs)
      .def_rw("min_tokens", &SamplingParams::min_tokens);
}

std::vector<std::pair<Token, float>> top_pairs(const Logprobs& logprobs) {
  std::vector<std::pair<Token, float>> pairs;
  for (const auto& [token, logprob] : logprobs.top) pairs.emplace_back(token, logprob);
  return pairs;
}

// The server pickles the logprobs that wait for a slow client, so the form is compact.
std::pair<float, nb::bytes> pickle_logprobs(const Logprobs& logprobs) {
  return {logprobs.logprob, nb::bytes(logprobs.top.data(), std::span(logprobs.top).size_bytes())};
}

void unpickle_logprobs(Logprobs& logprobs, const std::pair<float, nb::bytes>& state) {
  const auto& [logprob, bytes] = state;
  const auto* top = static_cast<const TokenLogprob*>(bytes.data());
  new (&logprobs) Logprobs{logprob, {top, top + bytes.size() / sizeof(*top)}};
}

void make_image(Image* image, int width, int height, const nb::bytes& rgb) {
  const std::span bytes(static_cast<const uint8_t*>(rgb.data()), rgb.size());
  const nb::gil_scoped_release unlocked;
  new (image) Image(width, height, {bytes.begin(), bytes.end()});
}

void bind_requests(nb::module_& module) {
  nb::class_<Image>(module, "Image")
      .def("__init__", &make_image, "width"_a, "height"_a, "rgb"_a)
      .def_prop_ro("width", &Image::width)
      .def_prop_ro("height", &Image::height);

  nb::class_<PromptImage>(module, "PromptImage")
      .def(nb::init<int, Image>(), "offset"_a, "image"_a)
      .def_ro("offset", &PromptImage::offset)
      .def_ro("image", &PromptImage::image);

  nb::class_<Thinking>(module, "Thinking")
      .def(nb::init<Token, Token, bool, std::optional<int>, std::vector<Token>>(), "start"_a,
           "end"_a, "open"_a, "budget"_a.none(), "before_end"_a);

  nb::class_<Request>(module, "Request")
      .def(nb::init<std::vector<Token>, SamplingParams>(), "prompt"_a, "params"_a)
      .def_rw("thinking", &Request::thinking)
      .def_rw("guided", &Request::guided)
      .def_rw("interactive", &Request::interactive)
      .def_rw("grammar_triggers", &Request::grammar_triggers)
      .def_rw("cache_salt", &Request::cache_salt)
      .def_rw("images", &Request::images)
      .def_rw("priority", &Request::priority);

  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("logprob", &Logprobs::logprob)
      .def_prop_ro("top", &top_pairs)
      .def("__getstate__", &pickle_logprobs)
      .def("__setstate__", &unpickle_logprobs);

  nb::enum_<FinishReason>(module, "FinishReason")
      .value("NONE", FinishReason::kNone)
      .value("STOP", FinishReason::kStop)
      .value("LENGTH", FinishReason::kLength)
      .value("CANCELLED", FinishReason::kCancelled)
      .value("ERROR", FinishReason::kError);

  nb::class_<Output>(module, "Output")
      .def_ro("index", &Output::index)
      .def_ro("tokens", &Output::tokens)
      .def_ro("finish_reason", &Output::finish_reason)
      .def_prop_ro("error", [](const Output& output) { return decode(output.error); })
      .def_ro("logprobs", &Output::logprobs, nb::rv_policy::copy)
      .def_ro("prompt_logprobs", &Output::prompt_logprobs, nb::rv_policy::copy)
      .def_ro("cached_tokens", &Output::cached_tokens)
      .def_ro("matched_tokens", &Output::matched_tokens)
      .def_ro("queue_seconds", &Output::queue_seconds)
      .def_ro("wants_mask", &Output::wants_mask)
      .def_ro("drafts", &Output::drafts)
      .def_ro("max_drafts", &Output::max_drafts);
}

void bind_stats(nb::module_& module) {
  nb::class_<EngineStats>(module, "Stats")
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("steps", &EngineStats::steps)
      .def_ro("step_seconds", &EngineStats::step_seconds)
      .def_ro("computed_tokens", &EngineStats::computed_tokens)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_tokens", &EngineStats::cached_tokens)
      .def_ro("generated_tokens", &EngineStats::generated_tokens)
      .def_ro("restored_tokens", &EngineStats::restored_tokens)
      .def_ro("expert_uses", &EngineStats::expert_uses)
      .def_ro("expert_reads", &EngineStats::expert_reads)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("encoded_images", &EngineStats::encoded_images)
      .def_ro("drafted_tokens", &EngineStats::drafted_tokens)
      .def_ro("accepted_tokens", &EngineStats::accepted_tokens)
      .def_ro("pages", &EngineStats::pages)
      .def_ro("used_pages", &EngineStats::used_pages)
      .def_ro("cached_pages", &EngineStats::cached_pages)
      .def_ro("slots", &EngineStats::slots)
      .def_ro("used_slots", &EngineStats::used_slots)
      .def_ro("cached_slots", &EngineStats::cached_slots)
      .def_ro("rank_restarts", &EngineStats::rank_restarts)
      .def_prop_ro("recovering", [](const EngineStats& stats) { return decode(stats.recovering); })
      .def_prop_ro("failure", [](const EngineStats& stats) { return decode(stats.failure); });
}

// Each mask is whole words.
void allow_bytes(Stream& stream, size_t index, const nb::bytes& masks,
                 const std::vector<Token>& drafts) {
  std::vector<uint32_t> words(ceil_div(masks.size(), sizeof(uint32_t)));
  std::memcpy(words.data(), masks.data(), masks.size());
  const nb::gil_scoped_release unlocked;
  stream.allow(index, words, drafts);
}

void bind_engine(nb::module_& module) {
  nb::class_<OutputNotifier>(module, "OutputNotifier")
      .def(nb::init<>())
      .def("fileno", &OutputNotifier::fileno)
      .def("take", &OutputNotifier::take);

  nb::class_<Stream>(module, "Stream")
      .def("next", &Stream::next, "timeout"_a, WithoutGil())
      .def("cancel", &Stream::cancel, "index"_a, WithoutGil())
      .def("allow", &allow_bytes, "index"_a, "masks"_a, "drafts"_a = std::vector<Token>())
      .def("allow_any", &Stream::allow_any, "index"_a, WithoutGil());

  nb::class_<ClosableEngine>(module, "Engine")
      .def(nb::init<const std::filesystem::path&, const EngineOptions&, const LoadProgress&>(),
           "model"_a, "options"_a, "progress"_a)
      .def("submit", &ClosableEngine::submit, "requests"_a, "notifier"_a.none() = nb::none(),
           "key"_a = 0)
      .def("stats", &ClosableEngine::stats)
      .def("max_model_len", &ClosableEngine::max_model_len)
      .def("logits", &ClosableEngine::logits, "tokens"_a, "images"_a = std::vector<PromptImage>())
      .def("expert_load", &ClosableEngine::expert_load)
      .def("vocab_size", &ClosableEngine::vocab_size)
      .def("plan_json", &ClosableEngine::plan_json)
      .def("close", &ClosableEngine::close);

  module.def("launcher_rank", &launcher_rank, "options"_a);
  module.def("plan_json", &plan_json, "model"_a, "options"_a, WithoutGil());
  module.def("quantize_checkpoint", &quantize_checkpoint, "source"_a, "out"_a, "to"_a, "rotate"_a,
             "progress"_a, WithoutGil());
}

// With the end tokens as `eos_token_id`.
std::string gguf_metadata_json(const std::filesystem::path& path) {
  gguf::File file = gguf::open(path);
  file.metadata["eos_token_id"] = gguf::end_tokens(file);
  return file.metadata.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

void bind_checkpoints(nb::module_& module) {
  module.def("gguf_metadata_json", &gguf_metadata_json, "path"_a, WithoutGil());
  module.def("gguf_header_bytes", &gguf::header_bytes, "path"_a, WithoutGil());
  module.def("available_memory", [] { return available_memory(); });
}

void bind_placement(nb::module_& module) {
  nb::class_<Imbalance>(module, "Imbalance")
      .def_ro("before", &Imbalance::before)
      .def_ro("after", &Imbalance::after);

  module.def("write_placement", &write_placement, "file"_a, "load"_a, "ep_size"_a, "redundant"_a,
             WithoutGil());
}

void bind_diagnostics(nb::module_& module) {
  nb::class_<BenchmarkOptions>(module, "BenchmarkOptions")
      .def(nb::init<>())
      .def_rw("model", &BenchmarkOptions::model)
      .def_rw("shape", &BenchmarkOptions::shape)
      .def_rw("layers", &BenchmarkOptions::layers)
      .def_rw("prefill", &BenchmarkOptions::prefill)
      .def_rw("decode", &BenchmarkOptions::decode)
      .def_rw("depth", &BenchmarkOptions::depth)
      .def_rw("batch", &BenchmarkOptions::batch)
      .def_rw("repeat", &BenchmarkOptions::repeat)
      .def_rw("predict", &BenchmarkOptions::predict)
      .def_rw("fixed_drafts", &BenchmarkOptions::fixed_drafts)
      .def_rw("profile", &BenchmarkOptions::profile);

  module.def("run_benchmarks", &run_benchmarks, "benchmarks"_a, "options"_a, "progress"_a,
             WithoutGil());

  nb::class_<OpCheck>(module, "OpCheck")
      .def_ro("name", &OpCheck::name)
      .def_ro("error", &OpCheck::error)
      .def_ro("limit", &OpCheck::limit)
      .def_prop_ro("failure", [](const OpCheck& check) { return decode(check.failure); })
      .def_prop_ro("passed", &OpCheck::passed);

  nb::class_<SelftestReport>(module, "SelftestReport")
      .def_ro("device", &SelftestReport::device)
      .def_prop_ro("facts", [](const SelftestReport& report) { return decode(report.facts); })
      .def_ro("checks", &SelftestReport::checks);

  module.def("run_selftest", &run_selftest, "options"_a, WithoutGil());
}

}  // namespace
}  // namespace sluice::bindings

NB_MODULE(_core, module) {
  // A program may well end with a model still open.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(sluice::bindings::translate_exception);
  sluice::bindings::bind_options(module);
  sluice::bindings::bind_requests(module);
  sluice::bindings::bind_stats(module);
  sluice::bindings::bind_engine(module);
  sluice::bindings::bind_checkpoints(module);
  sluice::bindings::bind_placement(module);
  sluice::bindings::bind_diagnostics(module);
  sluice::bindings::bind_moe(module);
}
