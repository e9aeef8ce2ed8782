#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "Formats/Tokenizer/Traced.h"

namespace keel::formats {

/// Text cut into non-empty pieces, roughly words, that no token spans. The pieces share one buffer.
class Pieces {
public:
    /// `startsInput` says that nothing of the caller's text lies before these pieces.
    explicit Pieces(bool startsInput) : startsInput_(startsInput) {}

    void reserve(std::size_t bytes) { all_.text.reserve(bytes); }
    /// Adds to the piece being built.
    void append(TracedView part) { all_.append(part); }
    /// The same for one character, which is quicker to copy by hand.
    void append(std::string_view character, const Origin* origin) {
        for (const char byte : character) all_.text += byte;
        all_.attribute(origin);
    }
    /// Ends the piece being built, if there is one.
    void cut() {
        if (all_.text.size() > bounds_.back()) bounds_.push_back(all_.text.size());
    }
    /// Notes that some text was left out here.
    void skip() noexcept { startsInput_ = startsInput_ && !all_.text.empty(); }

    bool startsInput() const noexcept { return startsInput_; }
    bool atStartOfInput() const noexcept { return startsInput_ && all_.text.empty(); }
    std::size_t size() const noexcept { return bounds_.size() - 1; }
    TracedView operator[](std::size_t index) const noexcept {
        return all_.view().narrowedTo({all_.text.data() + bounds_[index], bounds_[index + 1] - bounds_[index]});
    }

private:
    TracedText all_;
    std::vector<std::size_t> bounds_{0};
    bool startsInput_;
};

}  // namespace keel::formats
