#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Server/Fields.h"
#include "Server/Histogram.h"
#include "Server/Http/Call.h"

namespace keel::server {

enum class Task : std::uint8_t { Chat, Complete, Score, Tokenize, Embed, Rerank, Classify };

struct ModelStats {
    std::int64_t waiting = 0;
    std::int64_t running = 0;
    std::int64_t promptTokens = 0;
    std::int64_t cachedTokens = 0;
    std::int64_t generatedTokens = 0;
    std::int64_t plannedBytes = 0;
    std::int64_t allocatedBytes = 0;
    std::optional<Histogram> secondsToFirstToken;
    bool isBroken = false;  ///< Its device has failed.
};

struct ModelName {
    std::string id;
    std::string given;                 ///< On the command line. Requests may use either.
    std::vector<std::string> omitted;  ///< Parts of what the name stands for that are not loaded, such as "vision".
};

/// A model that is loaded. Any thread may call any member.
class Model {
public:
    explicit Model(ModelName itsName) : name(std::move(itsName)) {}
    virtual ~Model() = default;

    virtual bool does(Task task) const noexcept = 0;
    /// Throws HttpError, or std::invalid_argument for a bad request.
    virtual Answer answer(Task task, Fields request, const Call& call) = 0;
    virtual std::int64_t contextTokens() const noexcept = 0;
    virtual ModelStats stats() const = 0;

    const ModelName name;
};

using Models = std::vector<std::unique_ptr<Model>>;

}  // namespace keel::server
