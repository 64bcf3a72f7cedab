#pragma once

// Where later requests may leave a sequence's tokens, which is where snapshots are worth taking.

#include <optional>
#include <span>

#include "engine/sequence.h"

namespace sluice {

// Sets the forks of a new sequence's prompt. `message_ends` are the tokens that end one, sorted.
// Each stands `lookahead` tokens before the place where prompts part.
void find_forks(Sequence& sequence, std::span<const Token> message_ends, int lookahead);

// Adds a likely fork that another request has shown, ahead of what is computed. False if the
// sequence has no room for more.
bool add_fork(Sequence& sequence, int length);

// The fork after the tokens that are computed, the last `rows` of them just now, if there is one.
std::optional<Fork> present_fork(const Sequence& sequence, int rows);

}  // namespace sluice
