// Many requests at once. peer_vllm.py runs the same workloads.

#include <algorithm>
#include <array>
#include <format>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Decoders.h"

namespace keel::bench {
namespace {

constexpr std::int64_t longPrompt = 16384;

struct Lengths {
    int prompt;
    int answer;
};

/// A new request is sent whenever one ends.
struct Workload {
    const char* name;
    int requests;
    int atOnce;
    int sharedTokens;  ///< Ahead of each prompt's own.
    Lengths (*lengthsOf)(int request);
};

Lengths chatLengths(int request) {
    return {32 + request * 7919 % 993, 32 + request * 104729 % 481};
}

constexpr std::array workloads{Workload{"chat.x16", 48, 16, 0, chatLengths},
                               Workload{"chat.x64", 128, 64, 0, chatLengths},
                               Workload{"chat.x256", 512, 256, 0, chatLengths},
                               Workload{"short.x256", 1024, 256, 0, [](int) { return Lengths{128, 128}; }},
                               Workload{"prefix.x256", 256, 256, 1024, [](int) { return Lengths{64, 64}; }}};

double quantile(std::vector<double> values, double share) {
    std::ranges::sort(values);
    return values[static_cast<std::size_t>(share * static_cast<double>(values.size() - 1))];
}

/// How long each sequence waits between its tokens.
class Gaps {
public:
    void note(const Progress& progress, Clock::time_point now) {
        for (const Progress::Token& token : progress.tokens) {
            const auto [last, isFirst] = lastToken_.try_emplace(token.sequence, now);
            if (!isFirst) milliseconds_.push_back(1e3 * secondsBetween(last->second, now));
            last->second = now;
        }
    }
    double at(double share) const { return quantile(milliseconds_, share); }

private:
    std::map<SequenceId, Clock::time_point> lastToken_;
    std::vector<double> milliseconds_;
};

class ServingRows {
public:
    ServingRows(Run& run, const Generator& loaded, Quantization quantization)
        : run_(run), loaded_(loaded), quantization_(quantization) {}

    void serve(const std::string& shape, Quantization cache) {
        if (!run_.wantsAnyOf("serve." + shape)) return;
        Generator generator =
            make({.context = longPrompt + 64, .sequences = 256, .cacheTokens = 320'000, .cacheQuantization = cache});
        for (const Workload& work : workloads) {
            const std::string name = std::format("serve.{}.{}", shape, work.name);
            if (run_.wants(name)) serve(name, generator, work);
        }
        if (const std::string name = "serve." + shape + ".gap"; run_.wants(name)) {
            run_.add({name, median(3, [&] { return longestGap(generator); }), "ms"});
        }
    }

    /// The time of a pass that checks three guesses after a token, over that of a plain step.
    void verify(const std::string& name) {
        constexpr int tokens = 256;
        if (!run_.wants(name)) return;
        Generator plain = make({.context = 512});
        Generator guessing = make({.context = 512, .speculativeTokens = 3});
        // For every pass to have its guesses, they must be right. A reward for repeats makes about half of all tokens
        // follow themselves for ever.
        Request request{.maxTokens = tokens + 1, .sampling = {.repetitionPenalty = 1e-4F}};
        for (std::int32_t id = 1; request.prompt.empty() || guessing.generate(request).acceptedTokens != tokens / 4 * 3;
             ++id) {
            if (id > 32) throw std::runtime_error("no token repeats itself, so guesses cannot be timed");
            request.prompt.assign(128, id);
        }
        run_.add({name, 4 * secondsToDecode(guessing, request) / secondsToDecode(plain, request), "times"});
    }

    /// The time of a step whose draw is masked, over that of a plain one. A grammar's own work is hidden behind the
    /// step.
    void mask(const std::string& name) {
        if (!run_.wants(name)) return;
        Generator generator = make({.context = 512});
        Request request = nextRequest(128, 257);
        const double plain = secondsToDecode(generator, request);
        request.mask = [](std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
            std::ranges::fill(allowed, 1U << generated.size() % 32);
        };
        const std::vector<std::int32_t> ids = generator.generate(request).ids;
        for (int i = 0; i < std::ssize(ids); ++i) {
            if (ids[i] % 32 != i % 32) throw std::runtime_error("a token was drawn that its mask forbade");
        }
        run_.add({name, secondsToDecode(generator, request) / plain, "times"});
    }

private:
    static double secondsToDecode(Generator& generator, const Request& request) {
        return median(3, [&] {
            std::optional<Clock::time_point> first;
            generator.generate(request, [&](std::int32_t) {
                if (!first) first = Clock::now();
                return true;
            });
            return secondsBetween(first.value(), Clock::now());
        });
    }

    Generator make(GeneratorOptions options) {
        options.quantization = quantization_;
        Generator generator{context_, loaded_.config(), loaded_.weights(), options};
        generator.warmUp();
        return generator;
    }

    /// No two start alike, so nothing is shared by accident.
    Request nextRequest(std::int64_t promptTokens, std::int64_t newTokens) {
        return randomRequest(loaded_.config(), promptTokens, newTokens, ++seed_);
    }

    void serve(const std::string& name, Generator& generator, const Workload& work) {
        const std::vector<std::int32_t> shared = nextRequest(work.sharedTokens, 0).prompt;
        std::vector<Request> requests;
        for (int i = 0; i < work.requests; ++i) {
            requests.push_back(nextRequest(work.lengthsOf(i).prompt, work.lengthsOf(i).answer));
            requests.back().prompt.insert(requests.back().prompt.begin(), shared.begin(), shared.end());
        }

        struct Sent {
            const Request* request;
            Clock::time_point at;
        };
        std::map<SequenceId, Sent> sent;
        std::vector<Completion> done;
        std::vector<double> latencies;
        Gaps gaps;
        double tokens = 0;
        const Clock::time_point start = Clock::now();
        while (done.size() < requests.size()) {
            while (sent.size() < std::min(requests.size(), done.size() + work.atOnce)) {
                const Request& request = requests[sent.size()];
                sent.emplace(generator.submit(request), Sent{&request, Clock::now()});
            }
            Progress progress = generator.step();
            const Clock::time_point now = Clock::now();
            gaps.note(progress, now);
            for (Completion& completion : progress.completions) {
                const auto answer = static_cast<double>(completion.ids.size());
                tokens += answer;
                latencies.push_back(1e3 * secondsBetween(sent.at(completion.sequence).at, now) / answer);
                done.push_back(std::move(completion));
            }
        }
        const double seconds = secondsBetween(start, Clock::now());

        // Random layers amplify the rounding of FP8 inputs, so that two ways to the same logits correlate by only 0.9.
        const double lead = quantization_ == Quantization::Fp8 ? 1 : 2;
        for (std::size_t i = 0; i < done.size(); i += done.size() / 4) {
            checkTokens(generator, sent.at(done[i].sequence).request->prompt, done[i].ids, lead);
        }
        const double latency = quantile(latencies, 0.5);
        run_.add({name, tokens / seconds, "tok/s",
                  std::format("{:.1f} ms a token for the median request; 99% of gaps within {:.0f} ms", latency,
                              gaps.at(0.99)),
                  latency});
    }

    /// The longest wait of 16 running sequences while a long prompt arrives.
    double longestGap(Generator& generator) {
        std::vector<SequenceId> running(16);
        for (SequenceId& id : running) id = generator.submit(nextRequest(128, 512));
        for (int step = 0; step < 8; ++step) generator.step();
        Gaps gaps;
        Progress progress = generator.step();
        gaps.note(progress, Clock::now());
        generator.submit(nextRequest(longPrompt, 1));
        while (progress.completions.empty()) {
            progress = generator.step();
            gaps.note(progress, Clock::now());
        }
        for (const SequenceId id : running) generator.release(id);
        generator.step();
        return gaps.at(1);
    }

    Run& run_;
    const Generator& loaded_;
    Quantization quantization_;
    CudaExecutionContext context_{DeviceId::parse(run_.device)};
    std::size_t seed_ = 0;
};

}  // namespace

bool wantsServing(const Run& run, const std::string& shape) {
    return run.wantsAnyOf("serve." + shape) || run.wants("verify4." + shape) || run.wants("mask." + shape);
}

void measureServing(Run& run, const std::string& shape, const Generator& loaded, Quantization quantization) {
    ServingRows rows{run, loaded, quantization};
    rows.serve(shape, Quantization::None);
    if (quantization == Quantization::Fp8) rows.serve(shape + ".kv8", Quantization::Fp8);
    rows.verify("verify4." + shape);
    rows.mask("mask." + shape);
}

}  // namespace keel::bench
