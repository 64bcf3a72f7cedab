#pragma once

// Where later requests may leave a sequence's tokens, which is where snapshots are worth taking.

#include <optional>
#include <span>

#include "scheduler/sequence.h"

namespace sluice {

// Sets the branch points of a new sequence's prompt. `message_ends` are the tokens that end one,
// sorted. Each stands `lookahead` tokens before the place where prompts part.
void find_branch_points(Sequence& sequence, std::span<const Token> message_ends, int lookahead);

// Adds a likely branch point that another request has shown, ahead of what is computed. False if
// the sequence has no room for more.
bool add_branch_point(Sequence& sequence, int length);

// The branch point after `length` tokens, the last `rows` of them from one step, if there is one.
std::optional<BranchPoint> branch_point_at(const Sequence& sequence, int length, int rows);

}  // namespace sluice
