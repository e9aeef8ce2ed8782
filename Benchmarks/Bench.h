#pragma once

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace keel::bench {

struct Result {
    std::string name;
    double value = 0;
    std::string unit;
    std::string beside;  ///< How the value stands to a ceiling measured in the same run.
    /// Of a serving row: the median request's milliseconds for each of its tokens, from when it was sent.
    std::optional<double> latency;
};

/// A new folder, which goes with its contents.
struct TemporaryFolder {
    TemporaryFolder() {
        std::string name = (std::filesystem::temp_directory_path() / "keel-bench-XXXXXX").string();
        if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
        path = name;
    }
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }

    std::filesystem::path path;
};

/// What was asked for, and what has been measured.
struct Run {
    std::vector<std::string> only{""};
    std::string device = "auto";
    int threads = 0;
    std::string model;
    std::string weights;
    std::string imageFolder;
    std::int64_t decodeTokens = 256;
    std::vector<Result> results;

    bool wants(std::string_view name) const {
        const std::string whole = std::string{name} + "$";
        return std::ranges::any_of(only, [&](const std::string& prefix) { return whole.starts_with(prefix); });
    }
    bool wantsAnyOf(std::string_view prefix) const {
        return wants(prefix) ||
               std::ranges::any_of(only, [&](const std::string& name) { return name.starts_with(prefix); });
    }
    void add(Result result) {
        if (wants(result.name)) results.push_back(std::move(result));
    }
};

using Clock = std::chrono::steady_clock;

inline double secondsBetween(Clock::time_point start, Clock::time_point end) {
    return std::chrono::duration<double>(end - start).count();
}

/// The median of what `measure` returns, after a call to warm up.
template <class Measure>
double median(int repeats, Measure measure) {
    measure();
    std::vector<double> values(repeats);
    std::ranges::generate(values, measure);
    std::ranges::sort(values);
    return values[values.size() / 2];
}

/// The median time of a call that waits for its work.
template <class Work>
double medianSeconds(int repeats, Work work) {
    return median(repeats, [&] {
        const Clock::time_point start = Clock::now();
        work();
        return secondsBetween(start, Clock::now());
    });
}

/// A small pass runs other kernels than a large one does, and must give the same answer.
inline void checkAlike(std::span<const float> alone, std::span<const float> inBatch, std::span<const float> another) {
    const auto distance = [&](std::span<const float> to) {
        return std::transform_reduce(alone.begin(), alone.end(), to.begin(), 0.0, std::plus{},
                                     [](double a, double b) { return (a - b) * (a - b); });
    };
    if (!(distance(inBatch) < distance(another) / 10))
        throw std::runtime_error("an input's result depends on its batch");
}

/// The rows for a model folder, on any device.
void measureFolder(Run& run);
/// The rows for images. On the CPU there is one.
void measurePipeline(Run& run);
/// Likewise.
void measureResNet(Run& run);
/// On any device.
void measureGeneralOperations(Run& run);
/// Likewise, for the operators of pipelines.
void measureOperators(Run& run);

// These need a GPU.

struct ImagenetRate {
    std::vector<std::string> files;
    double imagesPerSecond = 0;
};

/// What pipeline.imagenet measures, and the JPEG files that it does so on.
ImagenetRate measureImagenet(const Run& run);
/// The rows for full-size model shapes.
void measureShapes(Run& run);
void measureFamilies(Run& run);
void measureRanks(Run& run);
void measureEncoders(Run& run);
void measureTraining(Run& run);
void measureKernels(Run& run);
void measureHistogram(Run& run);
void measureScratchpad(Run& run);
void measureLoading(Run& run);

}  // namespace keel::bench
