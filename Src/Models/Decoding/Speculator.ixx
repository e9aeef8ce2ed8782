/// Speculative decoding: a pass checks guesses at a sequence's next tokens, and keeps those that it would have drawn.
module;

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

module Keel.Models:Speculator;

import Keel.Compute;
import :Generator;
import :Span;

namespace keel {

struct Guess {
    SequenceId sequence{};
    const Request* request = nullptr;  ///< For its settings.
    std::span<const std::int32_t> text;
    std::int64_t length = 0;  ///< The most tokens to guess.
    std::vector<std::int32_t> tokens;
};

/// A source of guesses.
class Drafter {
public:
    Drafter() = default;
    Drafter(const Drafter&) = delete;
    Drafter& operator=(const Drafter&) = delete;
    virtual ~Drafter() = default;

    /// The time to guess one more token for every sequence, in plain steps.
    virtual double costPerToken() const noexcept { return 0; }
    /// For each token that it could guess, the odds that it is right if those before it are. This must be quick.
    virtual std::vector<double> odds(const Guess& guess) const = 0;
    /// Fills in each guess's tokens, up to its length. It zeroes the length of any that it is not ready for.
    virtual void draft(std::span<Guess> guesses) = 0;
    virtual void forget(SequenceId /*sequence*/) {}
    virtual void warmUp() {}
};

/// Guesses that the text goes on as it did after the longest earlier occurrence of its last tokens (prompt lookup).
std::unique_ptr<Drafter> makeNGramDrafter();

/// Decides how much to guess, from what a longer pass costs and from how each sequence's guesses have fared.
class Speculator {
public:
    /// Past these rows a pass is limited by arithmetic, and guesses take the place of other sequences' tokens.
    static std::int64_t mostRows(const DeviceSpec& target) noexcept;
    static int mostSequences(const DeviceSpec& target) noexcept;

    Speculator(std::unique_ptr<Drafter> drafter, int mostTokens, const DeviceSpec& target);

    Drafter& drafter() noexcept { return *drafter_; }
    /// Whether a batch this large has any room for guesses.
    bool suits(std::int64_t sequences) const noexcept { return sequences <= mostSequences_; }
    /// Cuts each guess to the length that gives the most tokens a second, in a pass of this many sequences. Returns
    /// whether any is left.
    bool chooseLengths(std::span<Guess> guesses, std::int64_t sequences, const PassLimits& limits);
    /// The first `accepted` of the tokens last chosen were right, and the next, if there was one, was wrong.
    void learn(SequenceId sequence, std::int64_t accepted);
    void forget(SequenceId sequence);

private:
    /// In plain steps. They are fixed and not measured, so that runs repeat.
    struct Costs {
        static Costs on(const DeviceSpec& target) noexcept;
        double ofPass(std::int64_t rows) const noexcept;

        std::int64_t mostRows;
        double ofAnyGuess;  ///< The host cannot run ahead of such a pass.
        std::int64_t freeRows;
        double perRow;
    };

    struct Record {
        double bias = 0;  ///< Added to the logarithm of the drafter's odds.
        std::int64_t position = 0;
        std::vector<double> chances;  ///< Of the tokens last chosen.
    };

    const std::vector<double>& chancesOf(const Guess& guess);

    std::unique_ptr<Drafter> drafter_;
    std::int64_t mostTokens_;
    int mostSequences_;
    Costs costs_;
    std::map<SequenceId, Record> records_;
};

}  // namespace keel
