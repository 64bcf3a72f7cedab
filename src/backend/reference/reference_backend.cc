#include "backend/reference/reference_backend.h"

#include <algorithm>

#include "backend/reference/mixers.h"
#include "backend/reference/moe.h"
#include "backend/reference/sampler.h"
#include "sluice/error.h"

namespace sluice::reference {
namespace {

struct RowBuffer : Buffer {
  bool row_per_output = false;
  std::vector<Row> rows;
};

struct ReferenceNorm : Norm {
  Row weight;
  float eps = 0;
};

struct ReferenceLinear : Linear {
  std::vector<Matrix> parts;
};

struct ReferenceRouting : Routing {
  explicit ReferenceRouting(int slot_count) : slots(slot_count) {}

  size_t slots;
  std::vector<std::vector<Choice>> choices;
};

std::vector<Row>& rows(Buffer& buffer) { return static_cast<RowBuffer&>(buffer).rows; }
const std::vector<Row>& rows(const Buffer& buffer) {
  return static_cast<const RowBuffer&>(buffer).rows;
}

Row scaled(Row row, float scale) {
  for (float& value : row) value *= scale;
  return row;
}

void add(Values branch, Row& residual) {
  for (size_t i = 0; i < residual.size(); ++i) residual[i] += branch[i];
}

Row project(const Linear& linear, Values x, float scale) {
  Row out;
  for (const Matrix& part : static_cast<const ReferenceLinear&>(linear).parts) {
    for (const float value : part.times(x)) out.push_back(value * scale);
  }
  return out;
}

class ReferenceBackend : public Backend {
 public:
  Owned<Buffer> make_buffer(BufferKind kind, int /*max_cols*/) override {
    auto buffer = std::make_unique<RowBuffer>();
    buffer->row_per_output = has_row_per_output(kind);
    return buffer;
  }

  Owned<Routing> make_routing(const MoeSpec& spec) override {
    return std::make_unique<ReferenceRouting>(spec.slots());
  }

  Owned<Norm> load_norm(const Weight& weight, float eps) override {
    auto norm = std::make_unique<ReferenceNorm>();
    norm->weight = weight.read_floats();
    norm->eps = eps;
    return norm;
  }

  Owned<Linear> load_linear(std::span<const Weight> parts) override {
    auto linear = std::make_unique<ReferenceLinear>();
    for (const Weight& part : parts) linear->parts.emplace_back(part);
    return linear;
  }

  Owned<Attention> load_attention(const AttentionSpec& spec,
                                  const AttentionWeights& weights) override {
    return std::make_unique<ReferenceAttention>(spec, weights);
  }

  Owned<GatedDelta> load_gated_delta(const DeltaSpec& spec, const DeltaWeights& weights) override {
    return std::make_unique<ReferenceGatedDelta>(spec, weights);
  }

  Owned<Router> load_router(const MoeSpec& spec, const MoeWeights& weights) override {
    return std::make_unique<ReferenceRouter>(spec, weights);
  }

  Owned<Experts> load_experts(const MoeSpec& /*spec*/, const MoeWeights& weights,
                              const Placement& /*placement*/) override {
    return std::make_unique<ReferenceExperts>(weights);
  }

  void run(const Step& step, const void* /*program*/, FunctionRef<void()> forward) override {
    step_ = &step;
    forward();
  }

  void embed(const Linear& table, float scale, Buffer& residual) override {
    const Matrix& matrix = static_cast<const ReferenceLinear&>(table).parts.front();
    fill(residual, [&](int row) { return scaled(matrix.row(step_->tokens[row]), scale); });
  }

  void norm(const Norm& norm, const Buffer& residual, Buffer& out) override {
    const auto& layer = static_cast<const ReferenceNorm&>(norm);
    const bool gathers = static_cast<RowBuffer&>(out).row_per_output;
    fill(out, [&](int row) {
      return rms_norm(rows(residual)[gathers ? step_->output_rows[row] : row], layer.weight,
                      layer.eps);
    });
  }

  void carry(const Norm& norm, const Buffer& from, Buffer& to) override {
    const auto& layer = static_cast<const ReferenceNorm&>(norm);
    fill(to, [&](int row) {
      return rms_norm(rows(from)[step_->carried_rows[row]], layer.weight, layer.eps);
    });
  }

  void linear(const Linear& linear, const Buffer& in, float scale, Buffer& out) override {
    fill(out, [&](int row) { return project(linear, rows(in)[row], scale); });
  }

  void add_linear(const Linear& linear, const Buffer& in, float scale, Buffer& residual) override {
    for (int row = 0; row < step_->rows(); ++row)
      add(project(linear, rows(in)[row], scale), rows(residual)[row]);
  }

  void swiglu(Buffer& projected, Buffer& out) override {
    fill(out, [&](int row) {
      const Values both = rows(projected)[row];
      return reference::swiglu(both.first(both.size() / 2), both.last(both.size() / 2));
    });
  }

  void attention(Attention& layer, Buffer& projected, Buffer& out) override {
    rows(out).resize(step_->rows());
    for (const StepSequence& sequence : step_->sequences) {
      for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        rows(out)[row] = static_cast<ReferenceAttention&>(layer).next_token(
            sequence, step_->positions[row], rows(projected)[row]);
      }
    }
  }

  void gated_delta(GatedDelta& layer, Buffer& projected, Buffer& out) override {
    rows(out).resize(step_->rows());
    for (const StepSequence& sequence : step_->sequences) {
      static_cast<ReferenceGatedDelta&>(layer).run(*step_, sequence, rows(projected), rows(out));
    }
  }

  void route(Router& router, const Buffer& in, Routing& routing) override {
    auto& choices = static_cast<ReferenceRouting&>(routing).choices;
    choices.resize(step_->rows());
    for (int row = 0; row < step_->rows(); ++row)
      choices[row] = static_cast<ReferenceRouter&>(router).route(rows(in)[row]);
  }

  void dispatch_ffn_combine(const Experts& experts, const Buffer& in, const Routing& routing,
                            float scale, Buffer& residual) override {
    const auto& choices = static_cast<const ReferenceRouting&>(routing).choices;
    for (int row = 0; row < step_->rows(); ++row) {
      const Row sum =
          static_cast<const ReferenceExperts&>(experts).weighted_sum(rows(in)[row], choices[row]);
      add(scaled(sum, scale), rows(residual)[row]);
    }
  }

  void copy_page(Attention& layer, const PageCopy& copy) override {
    static_cast<ReferenceAttention&>(layer).copy_page(copy);
  }

  void sample(Buffer& logits, std::span<const SampleRequest> requests,
              std::span<Token> tokens) override {
    for (size_t row = 0; row < requests.size(); ++row)
      tokens[row] = reference::sample(requests[row], rows(logits)[row]);
  }

  void read(const Buffer& buffer, int first_row, std::span<float> values) override {
    for (auto place = values.begin(); place != values.end();)
      place = std::ranges::copy(rows(buffer)[first_row++], place).out;
  }

  void write(Buffer& buffer, int cols, std::span<const float> values) override {
    rows(buffer).clear();
    for (auto row = values.begin(); row != values.end(); row += cols)
      rows(buffer).emplace_back(row, row + cols);
  }

  void write_routing(Routing& routing, std::span<const int32_t> experts,
                     std::span<const float> weights) override {
    auto& written = static_cast<ReferenceRouting&>(routing);
    written.choices.assign(experts.size() / written.slots, {});
    for (size_t pair = 0; pair < experts.size(); ++pair)
      written.choices[pair / written.slots].push_back({experts[pair], weights[pair]});
  }

  std::vector<int64_t> expert_load(const Router& router) override {
    return static_cast<const ReferenceRouter&>(router).load();
  }

  DeviceRates measure_rates() override {
    throw DeviceError("the reference back end has no device to measure");
  }

 private:
  void fill(Buffer& out, FunctionRef<Row(int row)> make_row) const {
    rows(out).resize(static_cast<RowBuffer&>(out).row_per_output ? step_->outputs()
                                                                 : step_->rows());
    for (int row = 0; row < std::ssize(rows(out)); ++row) rows(out)[row] = make_row(row);
  }

  const Step* step_ = nullptr;
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace sluice::reference
