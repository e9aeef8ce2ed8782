#include "Chat/Grammar/MaskCompiler.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "Common/Require.h"

namespace keel::chat {
namespace {

constexpr std::int64_t cacheBytes = std::int64_t{96} << 20;

/// What the copies of a mask share.
struct CompiledMask {
    xgrammar::CompiledGrammar grammar;
    xgrammar::TokenizerInfo tokens;
    MaskSpec spec;
    std::vector<std::uint32_t> usable;  ///< All but the special tokens that are not markers.
};

void setBit(std::span<std::uint32_t> words, std::int32_t id, bool value) {
    std::uint32_t& word = words[static_cast<std::size_t>(id / 32)];
    word = (word & ~(1U << id % 32)) | std::uint32_t{value} << id % 32;
}

class GrammarMask {
public:
    explicit GrammarMask(std::shared_ptr<const CompiledMask> compiled) : compiled_(std::move(compiled)) {}
    /// xgrammar's own copy would share the matcher.
    GrammarMask(const GrammarMask& other) : compiled_(other.compiled_) {}
    GrammarMask& operator=(const GrammarMask&) = delete;

    void operator()(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        const bool goesOn =
            seen_.size() <= generated.size() && std::ranges::equal(seen_, generated.first(seen_.size()));
        if (!matcher_ || !goesOn) {
            seen_.clear();
            start_.clear();
            restart(compiled_->spec.lead);
        }
        for (const std::int32_t id : generated.subspan(seen_.size())) accept(id);

        words_.resize(compiled_->usable.size());
        auto length = static_cast<std::int64_t>(words_.size());
        DLTensor tensor{
            .data = words_.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLInt, 32, 1}, .shape = &length};
        matcher_->FillNextTokenBitmask(&tensor);
        for (std::size_t i = 0; i < words_.size(); ++i) words_[i] &= compiled_->usable[i];
        for (const std::int32_t id : compiled_->spec.stopIds) setBit(words_, id, matcher_->IsCompleted());

        words_.resize(allowed.size());
        for (std::size_t i = 0; i < allowed.size(); ++i) allowed[i] &= words_[i];
    }

private:
    void restart(const std::string& text) {
        matcher_.emplace(compiled_->grammar);
        if (!text.empty() && !matcher_->AcceptString(text)) throw std::logic_error("a grammar refused its own lead");
    }

    void accept(std::int32_t id) {
        const MaskSpec& spec = compiled_->spec;
        const std::vector<std::string>& bytes = compiled_->tokens.GetDecodedVocab();
        if (id < 0 || std::cmp_greater_equal(id, bytes.size()) || !matcher_->AcceptToken(id)) {
            matcher_.reset();
            refuse("the mask did not allow token {} at position {}", id, seen_.size());
        }
        seen_.push_back(id);
        if (start_.size() >= spec.opener.size()) return;
        start_ += bytes[static_cast<std::size_t>(id)];
        if (start_.starts_with(spec.opener)) restart(spec.leadAfterOpener + start_.substr(spec.opener.size()));
    }

    std::shared_ptr<const CompiledMask> compiled_;
    std::optional<xgrammar::GrammarMatcher> matcher_;
    std::vector<std::int32_t> seen_;
    std::string start_;  ///< The first bytes, until they are as many as the opener's.
    std::vector<std::uint32_t> words_;
};

}  // namespace

struct MaskCompiler::State {
    void buildTables() {
        const std::lock_guard lock(mutex);
        if (compiler) return;
        std::vector<std::string> bytes;
        specialIds.clear();
        for (std::int32_t id = 0; id < size; ++id) {
            VocabularyEntry entry = entryOf(id);
            if (entry.isSpecial) specialIds.push_back(id);
            bytes.push_back(std::move(entry.bytes));
        }
        // xgrammar is told of no stop token, since each request may have its own.
        tokens.emplace(bytes, xgrammar::VocabType::RAW, std::nullopt, std::vector<std::int32_t>{});
        compiler.emplace(*tokens, /*max_threads=*/1, /*cache_enabled=*/true, cacheBytes);
    }

    std::int64_t size = 0;
    std::function<VocabularyEntry(std::int32_t)> entryOf;

    std::mutex mutex;
    std::vector<std::int32_t> specialIds;
    std::optional<xgrammar::TokenizerInfo> tokens;
    std::optional<xgrammar::GrammarCompiler> compiler;
};

MaskCompiler::MaskCompiler(std::int64_t size, std::function<VocabularyEntry(std::int32_t)> entryOf)
    : state_(std::make_unique<State>()) {
    require(size > 0 && std::in_range<std::int32_t>(size), "a vocabulary cannot have {} tokens", size);
    state_->size = size;
    state_->entryOf = std::move(entryOf);
}

MaskCompiler::~MaskCompiler() = default;

Mask MaskCompiler::compile(const MaskSpec& spec) {
    require(!spec.stopIds.empty(), "an answer with a format needs a stop token to end it");
    for (const std::int32_t id : spec.stopIds) {
        require(id >= 0 && id < state_->size, "stop token {} is not in the vocabulary of {}", id, state_->size);
    }
    state_->buildTables();

    std::vector<std::uint32_t> usable(static_cast<std::size_t>((state_->size + 31) / 32));
    for (std::int32_t id = 0; id < state_->size; ++id) setBit(usable, id, true);
    for (const std::int32_t id : state_->specialIds) {
        const std::string& text = state_->tokens->GetDecodedVocab()[static_cast<std::size_t>(id)];
        setBit(usable, id,
               std::ranges::any_of(spec.markers, [&](const auto& marker) { return marker.starts_with(text); }));
    }
    try {
        return GrammarMask(std::make_shared<const CompiledMask>(
            CompiledMask{state_->compiler->CompileGrammar(spec.grammar), *state_->tokens, spec, std::move(usable)}));
    } catch (const std::runtime_error& error) {
        refuse("the format cannot be compiled: {:.200}", error.what());
    }
}

}  // namespace keel::chat
