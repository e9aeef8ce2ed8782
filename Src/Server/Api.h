#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "Server/Guard.h"
#include "Server/Http/Call.h"
#include "Server/Metrics.h"
#include "Server/Model.h"

namespace keel::server {

/// The server's routes, which are OpenAI's where it has one.
class Api final : public Responder {
public:
    /// `log` is given one line at a time, and never anything of a client's.
    Api(Models models, Guard guard, std::function<void(std::string_view)> log);

    Answer answer(Call& call) override;
    Answer reject(const HttpError& error) override;

private:
    struct Route;
    class Tally;

    static const Route* findRoute(std::string_view path);
    Answer dispatch(const Route* route, Call& call, Headers& headers);
    /// Of the exception that is being handled.
    HttpError currentError(std::string_view route);

    template <Task task>
    Answer run(Call& call);
    Answer listModels(Call& call);
    Answer showModel(Call& call);
    Answer health(Call& call);
    Answer metrics(Call& call);

    Model& modelNamed(std::string_view name) const;
    Model& modelFor(Task task, const Fields& request) const;
    std::string describe(const Model& model) const;
    bool isBroken() const;

    Models models_;
    Guard guard_;
    Metrics metrics_;
    std::int64_t startTime_;
    std::mutex logMutex_;
    std::function<void(std::string_view)> log_;
};

}  // namespace keel::server
