#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace keel::formats {

/// Text cut into non-empty pieces, roughly words, that no token spans. The pieces share one buffer.
class Pieces {
public:
    /// `startsInput` says that nothing of the caller's text lies before these pieces.
    explicit Pieces(bool startsInput) : startsInput_(startsInput) {}

    /// Adds to the piece being built.
    void append(std::string_view text) { text_.append(text); }
    /// Ends the piece being built, if there is one.
    void cut() {
        if (text_.size() > bounds_.back()) bounds_.push_back(text_.size());
    }
    /// Notes that some text was left out here.
    void skip() noexcept { startsInput_ = startsInput_ && !text_.empty(); }

    bool startsInput() const noexcept { return startsInput_; }
    bool atStartOfInput() const noexcept { return startsInput_ && text_.empty(); }
    std::size_t size() const noexcept { return bounds_.size() - 1; }
    std::string_view operator[](std::size_t index) const noexcept {
        return {text_.data() + bounds_[index], bounds_[index + 1] - bounds_[index]};
    }

private:
    std::string text_;
    std::vector<std::size_t> bounds_{0};
    bool startsInput_;
};

}  // namespace keel::formats
