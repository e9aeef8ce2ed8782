#pragma once

#include <cstddef>

#include "Chat/Grammar/Regex.h"

namespace keel::chat {

/// xgrammar works out a mask for each state of a grammar. For most states that is quick. For one that any word can go
/// on from, it takes a pass over the vocabulary, and one more for each state that can be live beside it.
struct GrammarCost {
    std::size_t states = 0;
    std::size_t passes = 0;
};

/// Refuses an expression that is too large once its repeats are written out.
GrammarCost costOf(const Regex& regex);

}  // namespace keel::chat
