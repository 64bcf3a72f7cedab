#include "cache/page_tree.h"

#include <algorithm>

namespace sluice {

PageTree::PageTree(int pages, int page_tokens, int lookahead)
    : page_tokens_(page_tokens),
      lookahead_(lookahead),
      nodes_(pages),
      tokens_(
          std::make_unique_for_overwrite<Token[]>(size_t{1} * pages * (page_tokens + lookahead))),
      free_(pages) {}

int32_t PageTree::take() {
  const int32_t page = free_.available() > 0 ? free_.take() : idle_.first;
  hold(page);
  evict(page);
  return page;
}

void PageTree::hold(int32_t page) {
  Node& node = nodes_[page];
  if (node.ref_count++ > 0 || node.length == 0) return;
  remove(idle_, &Node::idle, page);
  --idle_count_;
}

void PageTree::release(int32_t page) {
  Node& node = nodes_[page];
  if (--node.ref_count > 0) return;
  if (node.length == 0) return free_.release(page);
  append(idle_, &Node::idle, page);
  ++idle_count_;
}

void PageTree::fill(int32_t page, int32_t parent, CacheKey key) {
  Node& node = nodes_[page];
  if (node.length == 0) {
    node.parent = parent;
    node.salt = key.salt;
    append(children_of(parent), &Node::siblings, page);
  }
  std::ranges::copy(key.tokens.subspan(node.length), tokens_of(page) + node.length);
  node.length = static_cast<int32_t>(key.tokens.size()) - lookahead_;
}

void PageTree::evict(int32_t page) {
  Node& node = nodes_[page];
  if (node.length > 0) remove(children_of(node.parent), &Node::siblings, page);
  node.length = 0;
}

int PageTree::common_length(int32_t page, CacheKey key) const {
  if (nodes_[page].salt != key.salt) return 0;
  const std::span<const Token> own(tokens_of(page),
                                   length(page) > 0 ? length(page) + lookahead_ : 0);
  const auto equal = static_cast<int>(std::ranges::mismatch(own, key.tokens).in1 - own.begin());
  return std::max(0, equal - lookahead_);
}

PageTree::Child PageTree::closest_child(int32_t parent, CacheKey key) const {
  Child closest;
  int32_t page = parent == kNoPage ? roots_.first : nodes_[parent].children.first;
  for (; page != kNoPage && closest.common < page_tokens_; page = nodes_[page].siblings.next) {
    if (const int common = common_length(page, key); common > closest.common)
      closest = {page, common};
  }
  return closest;
}

void PageTree::append(List& list, Links Node::*links, int32_t page) {
  nodes_[page].*links = {.previous = list.last, .next = kNoPage};
  (list.last == kNoPage ? list.first : (nodes_[list.last].*links).next) = page;
  list.last = page;
}

void PageTree::remove(List& list, Links Node::*links, int32_t page) {
  const auto [previous, next] = nodes_[page].*links;
  (previous == kNoPage ? list.first : (nodes_[previous].*links).next) = next;
  (next == kNoPage ? list.last : (nodes_[next].*links).previous) = previous;
}

}  // namespace sluice
