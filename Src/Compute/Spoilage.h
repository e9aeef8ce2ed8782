#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace keel {

/// For an object whose bookkeeping a full heap can leave half done. Later calls are refused, rather than wrong.
class Spoilage {
public:
    explicit Spoilage(const char* owner) noexcept : owner_(owner) {}

    template <class Work>
    auto guard(const Work& work) try {
        if (isSpoiled_) {
            throw std::logic_error(std::string{owner_} +
                                   " cannot be used after the host ran out of memory: make another");
        }
        return work();
    } catch (const std::bad_alloc&) {
        isSpoiled_ = true;
        throw;
    }

private:
    const char* owner_;
    bool isSpoiled_ = false;
};

}  // namespace keel
