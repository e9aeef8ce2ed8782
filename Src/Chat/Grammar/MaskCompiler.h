#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace keel::chat {

/// The same type as TokenMask.
using Mask = std::function<void(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed)>;

struct VocabularyEntry {
    std::string bytes;  ///< A token with none is never allowed.
    bool isSpecial = false;
};

struct MaskSpec {
    std::string grammar;                ///< In xgrammar's EBNF.
    std::vector<std::string> markers;   ///< A special token is allowed only if it starts one of these.
    std::vector<std::int32_t> stopIds;  ///< Allowed where the grammar may end, and nowhere else.
    std::string lead;                   ///< The grammar reads this before the reply.
    /// Once a reply has begun with `opener`, the grammar starts again, with this lead in its place. That rules out
    /// other readings of the same text, which a grammar alone cannot do.
    std::string opener;
    std::string leadAfterOpener;
};

/// Has xgrammar turn grammars into masks for one vocabulary, and remembers the latest. Any number of threads may use
/// one at once.
class MaskCompiler {
public:
    /// `entryOf` is called for each id below `size`, when the first mask is compiled.
    MaskCompiler(std::int64_t size, std::function<VocabularyEntry(std::int32_t)> entryOf);
    ~MaskCompiler();

    /// The mask may outlive the compiler. Each copy follows a request of its own.
    Mask compile(const MaskSpec& spec);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel::chat
