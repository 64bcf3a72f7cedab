#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/index_pool.h"
#include "spec/step.h"

namespace sluice {

inline constexpr int32_t kNoPage = -1;

// Tokens that match only those of the same salt.
struct CacheKey {
  CacheKey first(size_t count) const { return {tokens.first(count), salt}; }
  CacheKey from(size_t position) const { return {tokens.subspan(position), salt}; }

  std::span<const Token> tokens;
  uint64_t salt = 0;
};

// The KV pages, as a tree of the tokens that they hold. Only a full page has children, and no two
// siblings are full of the same tokens. A page that no sequence holds stays until it is needed.
class PageTree {
 public:
  // What a position holds also depends on the `lookahead` tokens after it. So every span of tokens
  // here must run that far past the positions that it stands for.
  PageTree(int pages, int page_tokens, int lookahead);

  int available() const { return free_.available() + idle_count_; }
  int idle() const { return idle_count_; }
  bool is_idle(int32_t page) const { return nodes_[page].ref_count == 0; }

  // An empty page outside the tree, held once. It is a free one, or else the longest idle.
  int32_t take();
  void hold(int32_t page);
  // Release a sequence's pages from the last to the first, so that leaves are reused first.
  void release(int32_t page);

  // Says what a held page now holds, and puts it in the tree. `parent` is kNoPage for a first page.
  void fill(int32_t page, int32_t parent, CacheKey key);
  // Takes a held leaf out of the tree.
  void evict(int32_t page);

  int32_t parent(int32_t page) const { return nodes_[page].parent; }
  int length(int32_t page) const { return nodes_[page].length; }
  // How many of the page's first tokens `key` begins with.
  int common_length(int32_t page, CacheKey key) const;

  struct Child {
    int32_t page = kNoPage;
    int common = 0;
  };
  // The child that has the most in common with `key`.
  Child closest_child(int32_t parent, CacheKey key) const;

 private:
  struct Links {
    int32_t previous = kNoPage;
    int32_t next = kNoPage;
  };
  struct List {
    int32_t first = kNoPage;
    int32_t last = kNoPage;
  };
  struct Node {
    int32_t parent = kNoPage;
    int32_t length = 0;  // 0 outside the tree
    int32_t ref_count = 0;
    uint64_t salt = 0;
    List children;
    Links siblings;
    Links idle;
  };

  List& children_of(int32_t parent) { return parent == kNoPage ? roots_ : nodes_[parent].children; }
  Token* tokens_of(int32_t page) const {
    return &tokens_[size_t{1} * page * (page_tokens_ + lookahead_)];
  }
  void append(List& list, Links Node::*links, int32_t page);
  void remove(List& list, Links Node::*links, int32_t page);

  int page_tokens_;
  int lookahead_;
  std::vector<Node> nodes_;
  std::unique_ptr<Token[]> tokens_;  // [pages, page_tokens + lookahead]
  IndexPool free_;
  List roots_;
  List idle_;  // the longest idle first
  int idle_count_ = 0;
};

}  // namespace sluice
