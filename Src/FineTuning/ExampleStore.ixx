module;

#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <vector>

module Keel.FineTuning:ExampleStore;

import Keel.Formats;
import Keel.Models;
import :TrainingData;

namespace keel {

/// Examples in four bytes for each token, and a few words more. It grows without moving what it has.
class ExampleStore {
public:
    std::size_t size() const noexcept { return starts_.size(); }
    std::int64_t tokensOf(std::size_t index) const { return words_[starts_[index]]; }

    void add(const Example& example) {
        starts_.push_back(words_.size());
        words_.push_back(static_cast<std::int32_t>(example.ids.size()));
        words_.insert(words_.end(), example.ids.begin(), example.ids.end());
        words_.push_back(example.label);
        addRuns(example.learnt);
        addRuns(example.segments);
        addRuns(example.scores);
    }

    Example operator[](std::size_t index) const {
        auto next = words_.begin() + static_cast<std::ptrdiff_t>(starts_[index]);
        const std::int32_t tokens = *next++;
        Example example{{next, next + tokens}};
        next += tokens;
        example.label = *next++;
        readRuns(next, example.learnt);
        readRuns(next, example.segments);
        readRuns(next, example.scores);
        return example;
    }

private:
    /// A length and a value for each run of equal values, and then a length of zero.
    template <class T>
    void addRuns(const std::vector<T>& values) {
        for (std::size_t begin = 0, end = 0; begin < values.size(); begin = end) {
            const std::int32_t word = toWord(values[begin]);
            while (end < values.size() && toWord(values[end]) == word) ++end;
            words_.insert(words_.end(), {static_cast<std::int32_t>(end - begin), word});
        }
        words_.push_back(0);
    }

    template <class T>
    static void readRuns(std::deque<std::int32_t>::const_iterator& next, std::vector<T>& values) {
        while (const std::int32_t length = *next++) {
            if constexpr (sizeof(T) == sizeof *next) {
                values.resize(values.size() + length, std::bit_cast<T>(*next++));
            } else {
                values.resize(values.size() + length, *next++ != 0);
            }
        }
    }

    static std::int32_t toWord(std::int32_t value) noexcept { return value; }
    static std::int32_t toWord(float value) noexcept { return std::bit_cast<std::int32_t>(value); }

    std::deque<std::int32_t> words_;
    std::deque<std::size_t> starts_;
};

/// TrainingData, as a run keeps it.
struct StoredData {
    static StoredData read(const std::filesystem::path& path, const ModelFiles& files, const ModelConfig& model,
                           const DataOptions& options);

    ExampleStore examples;
    ClassLabels labels;
    std::uint64_t fingerprint = 0;
};

}  // namespace keel
