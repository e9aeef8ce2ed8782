#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <mutex>

#include "Server/Http/Call.h"

namespace keel::server {

/// Lets requests use something one at a time, in the order that they came.
class Line {
public:
    explicit Line(std::size_t mostWaiting) noexcept : mostWaiting_(mostWaiting) {}

    /// With the one whose turn it is.
    std::size_t length() const;

    class Place {
    public:
        /// Throws HttpError if the line is full.
        explicit Place(Line& line);
        Place(const Place&) = delete;
        Place& operator=(const Place&) = delete;
        ~Place();

        /// Throws HttpError if the call is given up first.
        void awaitTurn(const Call& call);
        void goToBack();

    private:
        Line& line_;
        std::list<std::condition_variable>::iterator bell_;
    };

private:
    std::size_t mostWaiting_;
    mutable std::mutex mutex_;
    std::list<std::condition_variable> bells_;
};

}  // namespace keel::server
