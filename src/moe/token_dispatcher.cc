#include "moe/token_dispatcher.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// On the channel of rows, a round is counts (in normal mode) and then rows until the last.
enum class Content : uint8_t { kCounts, kRows, kLastRows };

struct alignas(16) Header {
  int32_t rows = 0;
  Content content = Content::kRows;
  DispatchMode mode = DispatchMode::kNormal;
  WireFormat wire = WireFormat::kBf16;
};

constexpr size_t kPayloadBytes = kMessageBytes - sizeof(Header);
constexpr size_t kEntryAlignment = 16;

Header header_of(const std::byte* message) {
  Header header;
  std::memcpy(&header, message, sizeof(header));
  return header;
}

int32_t word_at(const std::byte* words, int index) {
  int32_t word = 0;
  std::memcpy(&word, words + index * sizeof(word), sizeof(word));
  return word;
}

void set_word(std::byte* words, int index, int32_t word) {
  std::memcpy(words + index * sizeof(word), &word, sizeof(word));
}

}  // namespace

int ExchangeShape::round_tokens() const {
  return ranks == 1 ? max_tokens : std::min(max_tokens, kMaxRemoteTokens / (ranks - 1));
}

TokenDispatcher::TokenDispatcher(const ExchangeShape& shape, Transport* transport,
                                 ExpertQueues& queues, ExchangeLog& log)
    : shape_(shape),
      transport_(transport),
      own_rank_(transport != nullptr ? transport->rank() : 0),
      queues_(queues),
      log_(log),
      wire_bytes_(wire_row_bytes(shape.wire, shape.hidden_size)),
      label_bytes_(round_up((1 + shape.moe.top_k) * sizeof(int32_t), kEntryAlignment)),
      result_bytes_(shape.hidden_size * sizeof(uint16_t)),
      peers_(shape.ranks - 1),
      awaited_(shape.moe.experts + 1) {
  const size_t longest = label_bytes_ + wire_row_bytes(WireFormat::kBf16, shape.hidden_size);
  if (shape.ranks > 1 && std::max(longest, shape.moe.experts * sizeof(int32_t)) > kPayloadBytes) {
    throw PlanError(concat("a hidden size of ", shape.hidden_size, " with ", shape.moe.experts,
                           " experts is too large for messages of ", format_bytes(kMessageBytes)));
  }
  for (int index = 0; index < shape.ranks - 1; ++index) {
    Peer& peer = peers_[index];
    peer.rank = index < own_rank_ ? index : index + 1;
    peer.tokens.reserve(shape.round_tokens());
    peer.counts.resize(shape.moe.experts);
    peer.results.reserve(size_t{1} * shape.round_tokens() * shape.moe.top_k);
  }
  // Room for the worst skew. The latest place to be freed is used first, so few are ever touched.
  send_buffer_ = std::make_unique_for_overwrite<uint16_t[]>(size_t{1} * shape.max_remote_tokens() *
                                                            shape.moe.top_k * shape.hidden_size);
  reset();
}

void TokenDispatcher::reset() {
  free_places_.resize(size_t{1} * shape_.max_remote_tokens() * shape_.moe.top_k);
  std::iota(free_places_.rbegin(), free_places_.rend(), 0);
  std::ranges::fill(awaited_, 0);
  awaited_results_ = 0;
}

void TokenDispatcher::begin_round(const ExchangeCall& call, int first_token, int end_token) {
  call_ = &call;
  next_input_ = shape_.max_tokens;
  uncounted_peers_ = shape_.ranks - 1;
  const bool is_normal = call.mode == DispatchMode::kNormal;
  for (Peer& peer : peers_) {
    peer.tokens.clear();
    peer.results.clear();
    peer.tokens_sent = peer.results_sent = 0;
    peer.sent_last = peer.got_counts = peer.got_last = false;
    peer.counts_pending = is_normal;
    std::ranges::fill(peer.counts, 0);
  }

  const int active_experts = shape_.moe.active_experts();
  for (int pair = first_token * active_experts; pair < end_token * active_experts; ++pair) {
    const int token = pair / active_experts;
    const int32_t expert = call.experts[pair];
    if (expert < 0 || (expert == shape_.moe.experts && !call.has_shared_expert)) {
      std::memset(call.results + size_t{1} * pair * shape_.hidden_size, 0, result_bytes_);
    } else if (expert == shape_.moe.experts || call.owners[expert] == own_rank_) {
      queues_.push(expert, {token, own_rank_, pair});
    } else {
      Peer& peer = peer_of(call.owners[expert]);
      if (peer.tokens.empty() || peer.tokens.back().token != token)
        peer.tokens.push_back({expert, token});
      peer.tokens.back().first_expert = std::min(peer.tokens.back().first_expert, expert);
      ++peer.counts[expert];
      ++awaited_results_;
    }
  }
  // In this order, a peer's low experts have all their rows while the rest still travel.
  for (Peer& peer : peers_) {
    if (is_normal) std::ranges::sort(peer.tokens, {}, &OutgoingToken::first_expert);
  }
}

void TokenDispatcher::move_rows() {
  for (Peer& peer : peers_) {
    while (!peer.sent_last) {
      std::byte* message = transport_->reserve(peer.rank, Channel::kRows);
      if (message == nullptr) break;
      send_rows(peer, message);
    }
  }
  // What follows a peer's last rows belongs to the next round.
  for (Peer& peer : peers_) {
    while (!peer.got_last) {
      const std::span<const std::byte> message = transport_->peek(peer.rank, Channel::kRows);
      if (message.empty()) break;
      receive_rows(peer, message.data());
      transport_->release(peer.rank, Channel::kRows);
    }
  }
}

void TokenDispatcher::send_rows(Peer& peer, std::byte* message) {
  Header header = {.mode = call_->mode, .wire = shape_.wire};
  std::byte* end = message + sizeof(Header);
  if (std::exchange(peer.counts_pending, false)) {
    header.content = Content::kCounts;
    end = std::ranges::copy(std::as_bytes(std::span(peer.counts)), end).out;
  } else {
    const size_t stride = label_bytes_ + round_up(wire_bytes_, kEntryAlignment);
    const size_t count = std::min(peer.tokens.size() - peer.tokens_sent, kPayloadBytes / stride);
    header.rows = static_cast<int32_t>(count);
    const ExchangeLog::Timer timer(log_, "send rows", header.rows);
    for (const OutgoingToken& outgoing : std::span(peer.tokens).subspan(peer.tokens_sent, count)) {
      set_word(end, 0, outgoing.token);
      for (int k = 0; k < shape_.moe.top_k; ++k) {
        const int32_t expert = call_->experts[outgoing.token * shape_.moe.active_experts() + k];
        set_word(end, 1 + k, expert >= 0 && call_->owners[expert] == peer.rank ? expert : -1);
      }
      std::memcpy(end + label_bytes_, call_->rows + outgoing.token * wire_bytes_, wire_bytes_);
      end += stride;
    }
    peer.tokens_sent += count;
    peer.sent_last = peer.tokens_sent == peer.tokens.size();
    header.content = peer.sent_last ? Content::kLastRows : Content::kRows;
    log_.dispatched_rows += header.rows;
    log_.dispatched_bytes += static_cast<int64_t>(count * wire_bytes_);
  }
  std::memcpy(message, &header, sizeof(header));
  transport_->send(peer.rank, Channel::kRows, end - message);
}

void TokenDispatcher::receive_rows(Peer& peer, const std::byte* message) {
  const Header header = header_of(message);
  if (header.mode != call_->mode || header.wire != shape_.wire) {
    throw DeviceError(concat("rank ", peer.rank, " and rank ", own_rank_,
                             " disagree on the dispatch mode or dtype"));
  }
  const std::byte* entry = message + sizeof(Header);
  if (header.content == Content::kCounts) {
    for (int expert = 0; expert < shape_.moe.experts; ++expert)
      awaited_[expert] += word_at(entry, expert);
    peer.got_counts = true;
    --uncounted_peers_;
    return;
  }

  const ExchangeLog::Timer timer(log_, "receive rows", header.rows);
  const size_t stride = label_bytes_ + round_up(wire_bytes_, kEntryAlignment);
  call_->worker.accept(next_input_, header.rows, entry + label_bytes_, stride);
  for (int row = 0; row < header.rows; ++row, ++next_input_, entry += stride) {
    for (int k = 0; k < shape_.moe.top_k; ++k) {
      const int32_t expert = word_at(entry, 1 + k);
      if (expert < 0) continue;
      if (call_->owners[expert] != own_rank_) {
        throw DeviceError(concat("rank ", peer.rank, " and rank ", own_rank_,
                                 " disagree on where expert ", expert, " lives"));
      }
      queues_.push(expert,
                   {next_input_, peer.rank, word_at(entry, 0) * shape_.moe.active_experts() + k});
      if (peer.got_counts) --awaited_[expert];
    }
  }
  peer.got_last = header.content == Content::kLastRows;
  if (peer.got_last && !peer.got_counts) --uncounted_peers_;
}

uint16_t* TokenDispatcher::result_for(const Pair& remote) {
  const int32_t place = free_places_.back();
  free_places_.pop_back();
  peer_of(remote.source).results.push_back({remote.number, place});
  return &send_buffer_[size_t{1} * place * shape_.hidden_size];
}

void TokenDispatcher::move_results() {
  for (Peer& peer : peers_) {
    while (peer.results_sent < peer.results.size()) {
      std::byte* message = transport_->reserve(peer.rank, Channel::kResults);
      if (message == nullptr) break;
      send_results(peer, message);
    }
  }
  for (const Peer& peer : peers_) {
    while (awaited_results_ > 0) {
      const std::span<const std::byte> message = transport_->peek(peer.rank, Channel::kResults);
      if (message.empty()) break;
      receive_results(message.data());
      transport_->release(peer.rank, Channel::kResults);
    }
  }
}

// The numbers of the pairs, and then their rows.
void TokenDispatcher::send_results(Peer& peer, std::byte* message) {
  const size_t count = std::min(peer.results.size() - peer.results_sent,
                                kPayloadBytes / (sizeof(int32_t) + result_bytes_));
  const Header header = {.rows = static_cast<int32_t>(count)};
  const ExchangeLog::Timer timer(log_, "send results", header.rows);
  std::memcpy(message, &header, sizeof(header));
  std::byte* end = message + sizeof(Header) + count * sizeof(int32_t);
  for (int row = 0; row < header.rows; ++row, end += result_bytes_) {
    const OutgoingResult& result = peer.results[peer.results_sent++];
    set_word(message + sizeof(Header), row, result.pair);
    std::memcpy(end, &send_buffer_[size_t{1} * result.place * shape_.hidden_size], result_bytes_);
    free_places_.push_back(result.place);
  }
  log_.returned_rows += header.rows;
  log_.returned_bytes += static_cast<int64_t>(count * result_bytes_);
  transport_->send(peer.rank, Channel::kResults, end - message);
}

void TokenDispatcher::receive_results(const std::byte* message) {
  const int count = header_of(message).rows;
  const ExchangeLog::Timer timer(log_, "receive results", count);
  const std::byte* rows = message + sizeof(Header) + count * sizeof(int32_t);
  for (int row = 0; row < count; ++row) {
    const size_t pair = word_at(message + sizeof(Header), row);
    std::memcpy(call_->results + pair * shape_.hidden_size, rows + row * result_bytes_,
                result_bytes_);
  }
  awaited_results_ -= count;
}

bool TokenDispatcher::rows_are_done() const {
  return std::ranges::all_of(peers_,
                             [](const Peer& peer) { return peer.sent_last && peer.got_last; });
}

bool TokenDispatcher::results_are_done() const {
  const auto has_sent_all = [](const Peer& peer) {
    return peer.results_sent == peer.results.size();
  };
  return awaited_results_ == 0 && std::ranges::all_of(peers_, has_sent_all);
}

}  // namespace sluice
