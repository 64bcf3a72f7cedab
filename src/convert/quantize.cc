#include "convert/quantize.h"

#include <algorithm>
#include <array>

#include "base/host.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/model_tensors.h"
#include "convert/export.h"
#include "sluice/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Tokenizers, templates, licences and the like; not what describes the source's own weights.
bool is_carried_over(const fs::path& file) {
  constexpr std::array kExtensions = {".json", ".jinja", ".txt", ".model"};
  const std::string name = file.filename().string();
  const bool is_wanted = std::ranges::count(kExtensions, file.extension().string()) > 0 ||
                         name.starts_with("LICENSE") || name.starts_with("NOTICE");
  return is_wanted && name != "config.json" && !name.ends_with(".index.json") &&
         !name.starts_with("quant") && name != "hf_quant_config.json" && fs::is_regular_file(file);
}

bool is_within(const fs::path& path, const fs::path& folder) {
  const auto real = [](const fs::path& any) { return fs::weakly_canonical(fs::absolute(any)); };
  return *real(path).lexically_relative(real(folder)).begin() != "..";
}

void check_source_is_safe(const fs::path& source, const fs::path& out) {
  if (is_within(out, source)) {
    throw PlanError(concat(out.string(), " is inside the source model; name a folder elsewhere"));
  }
  // Whatever is in the draft's place is taken for the remains of an earlier run, and removed.
  const fs::path draft = DraftFolder::draft_of(out);
  for (const fs::path& file : find_files(source, "", "")) {
    if (!is_within(file, draft) && !is_within(source, draft)) continue;
    throw PlanError(concat(out.string(), " is built in ", draft.string(),
                           ", which holds the source model; name another folder"));
  }
}

void copy_side_files(const fs::path& source, const DraftFolder& out) {
  for (const fs::path folder : {"", "additional_chat_templates"}) {
    if (!fs::is_directory(source / folder)) continue;
    for (const fs::path& path : find_files(source / folder, "", "")) {
      if (!is_carried_over(path)) continue;
      const Shard file(path);
      if (file.size() > kMaxJsonBytes) continue;
      std::string content(file.size(), '\0');
      file.read(0, std::ssize(content), content.data());
      out.write(folder / path.filename(), content);
    }
  }
}

void write_tensors(const Export& exported, const ShardWriter& shards,
                   const LoadProgress& progress) {
  constexpr int kMaxThreads = 64;  // each holds a few megabytes
  const std::vector<Export::Piece> pieces = exported.pieces();
  int64_t total = 0;
  for (const Export::Piece& piece : pieces) total += piece.bytes;
  ThreadPool pool(std::min(usable_cpus(), kMaxThreads));
  int64_t done = 0;
  for (std::span<const Export::Piece> left = pieces; !left.empty();) {
    progress(done, total);
    const auto batch = left.first(std::min<size_t>(left.size(), 32 * pool.size()));
    pool.run(static_cast<int>(batch.size()),
             [&](int task, int) { exported.write(batch[task], shards); });
    for (const Export::Piece& piece : batch) done += piece.bytes;
    left = left.subspan(batch.size());
  }
  shards.flush();
  progress(total, total);
}

}  // namespace

void quantize_checkpoint(const fs::path& source, const fs::path& out, const std::string& to,
                         bool rotate, const LoadProgress& progress) {
  if (to != "w8a8" && to != "w4a8") {
    throw PlanError(concat("to is \"", to, "\"; it must be w8a8 or w4a8"));
  }
  const ModelSpec spec = open_checkpoint(source).spec;
  if (!fs::is_directory(source)) {
    throw PlanError(concat(source.string(), " is a GGUF file, which runs as it is; only a ",
                           "safetensors checkpoint can be converted"));
  }
  check_source_is_safe(source, out);

  Json config = read_json_object(source / "config.json");
  const Fields fields(config, "config.json: ");
  const DeclaredQuantization declared(source, fields);
  ModelTensors found = find_model_tensors(source, fields);
  if (!found.draft_problem.empty()) throw CheckpointError(found.draft_problem);
  StoredTensors tensors(std::move(found.index), declared);
  const Export exported(spec, tensors, parse_quantize(to), rotate);
  for (const char* key : {"quantization_config", "compression_config"}) {
    config.erase(key);
    if (fields.has("text_config")) config["text_config"].erase(key);
  }
  config["quantization_config"] = exported.quantization_config();

  int64_t bytes = 0;
  for (const TensorToWrite& tensor : exported.tensors()) bytes += tensor.bytes;
  DraftFolder folder(out, bytes);
  copy_side_files(source, folder);
  write_tensors(exported, ShardWriter(folder, exported.tensors()), progress);
  folder.write("config.json", config.dump(2) + '\n');
  folder.commit();
}

}  // namespace sluice
