#include "Server/Line.h"

#include "Common/Format.h"

namespace keel::server {

std::size_t Line::length() const {
    const std::lock_guard lock{mutex_};
    return bells_.size();
}

Line::Place::Place(Line& line) : line_(line) {
    const std::lock_guard lock{line.mutex_};
    if (line.bells_.size() > line.mostWaiting_)
        throw HttpError(429, formatted("the queue of {} is full; try again later", line.mostWaiting_),
                        "rate_limit_exceeded");
    bell_ = line.bells_.emplace(line.bells_.end());
}

Line::Place::~Place() {
    const std::lock_guard lock{line_.mutex_};
    line_.bells_.erase(bell_);
    if (!line_.bells_.empty()) line_.bells_.front().notify_one();
}

void Line::Place::awaitTurn(const Call& call) {
    for (bool isFirst = false; !isFirst;) {
        call.requireWanted();
        std::unique_lock lock{line_.mutex_};
        isFirst = bell_->wait_for(lock, timeToNoticeDisconnect, [&] { return bell_ == line_.bells_.begin(); });
    }
}

void Line::Place::goToBack() {
    const std::lock_guard lock{line_.mutex_};
    line_.bells_.splice(line_.bells_.end(), line_.bells_, bell_);
    line_.bells_.front().notify_one();
}

}  // namespace keel::server
