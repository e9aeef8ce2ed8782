module;

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

export module Keel.Training:TrainingCheckpoint;

namespace keel {
struct CheckpointContents;
}

export namespace keel {

/// A file that Trainer::save wrote. Copies share it.
class TrainingCheckpoint {
public:
    /// Reads the file through. Throws std::runtime_error, naming the cause, if it is damaged, is no checkpoint, or is
    /// of a newer version.
    explicit TrainingCheckpoint(const std::filesystem::path& path);

    /// How many had been taken.
    std::int64_t steps() const noexcept;
    /// What the caller gave to Trainer::save.
    const std::string& notes() const noexcept;

private:
    friend class Trainer;
    std::shared_ptr<const CheckpointContents> contents_;
};

}  // namespace keel
