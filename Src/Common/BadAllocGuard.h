#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace keel {

/// For an object whose bookkeeping a std::bad_alloc can leave half done. Later calls throw, rather than go wrong.
class BadAllocGuard {
public:
    explicit BadAllocGuard(const char* owner) noexcept : owner_(owner) {}

    template <class Work>
    auto run(const Work& work) try {
        if (hasRunOut_) {
            throw std::logic_error(std::string{owner_} +
                                   " cannot be used after the host ran out of memory: make another");
        }
        return work();
    } catch (const std::bad_alloc&) {
        hasRunOut_ = true;
        throw;
    }

private:
    const char* owner_;
    bool hasRunOut_ = false;
};

}  // namespace keel
