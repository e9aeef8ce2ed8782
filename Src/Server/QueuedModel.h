/// Include it after every standard header.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "Common/Require.h"
#include "Server/Line.h"
#include "Server/Model.h"

import Keel.Compute;

namespace keel::server {

/// An encoder, of texts or of images. It runs one request at a time.
class QueuedModel : public Model {
public:
    ModelStats stats() const final {
        const auto requests = static_cast<std::int64_t>(line_.length());
        const std::int64_t running = std::min<std::int64_t>(requests, 1);
        return {.waiting = requests - running,
                .running = running,
                .promptTokens = totalTokens_,
                .plannedBytes = static_cast<std::int64_t>(plannedBytes()),
                .allocatedBytes = static_cast<std::int64_t>(context_->getMemoryUse().deviceBytes),
                .isBroken = isBroken_};
    }

protected:
    QueuedModel(ModelName itsName, std::shared_ptr<IExecutionContext> context, std::size_t queue)
        : Model(std::move(itsName)), context_(std::move(context)), line_(queue) {}

    virtual std::size_t plannedBytes() const noexcept = 0;
    IExecutionContext& context() const noexcept { return *context_; }
    void countTokens(std::int64_t tokens) noexcept { totalTokens_ += tokens; }

    /// In each turn, `runSome` takes a few inputs from the index that it is given, and returns how many. So a long
    /// request neither holds up the others nor outlasts its client.
    template <class RunSome>
    void runInTurns(std::size_t inputs, const Call& call, const RunSome& runSome) {
        try {
            Line::Place place{line_};
            for (std::size_t done = 0; done < inputs; place.goToBack()) {
                place.awaitTurn(call);
                done += runSome(done);
            }
        } catch (const FatalDeviceError&) {
            isBroken_ = true;
            throw;
        }
    }

    static bool wantsBase64(const Fields& request) {
        const std::string format = request.text("encoding_format").value_or("float");
        require(format == "float" || format == "base64", "'encoding_format' must be 'float' or 'base64'");
        return format == "base64";
    }

    static std::size_t topOf(const Fields& request, std::int64_t fallback = anyCount) {
        return static_cast<std::size_t>(request.integer("top_n", 1, anyCount).value_or(fallback));
    }

private:
    std::shared_ptr<IExecutionContext> context_;
    Line line_;
    std::atomic<std::int64_t> totalTokens_ = 0;
    std::atomic<bool> isBroken_ = false;
};

}  // namespace keel::server
