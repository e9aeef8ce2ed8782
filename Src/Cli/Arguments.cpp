#include "Cli/Arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <map>
#include <regex>
#include <sstream>
#include <string_view>

#include "Common/Format.h"

#include "Cli/Output.h"

namespace keel::cli {
namespace {

constexpr int badUsage = 2;

/// Rewrites "1.5GiB", "12 GB" or "4096" as bytes.
std::string toBytes(std::string& text) {
    const std::map<std::string, double> units{{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                              {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                              {"gib", 0x1p30}, {"tib", 0x1p40}};
    double number = -1;
    const char* const end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
    const auto unit = units.find(CLI::detail::to_lower(CLI::detail::trim_copy(end)));
    if (unit == units.end() || !(number >= 0 && number * unit->second < 0x1p63)) {
        return "expected a size such as 12GiB or 500MB, found " + text;
    }
    text = std::to_string(static_cast<std::size_t>(number * unit->second));
    return {};
}

/// CLI11 would read a leading zero as octal.
template <class T>
CLI::Validator within(T lowest, T highest = std::numeric_limits<T>::max()) {
    const auto check = [=](std::string& text) -> std::string {
        T value{};
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
        if (error != std::errc{} || *end != '\0' || !(value >= lowest && value <= highest)) {
            const bool isBounded = highest != std::numeric_limits<T>::max();
            return formatted("expected a number from {}{}, found {}", lowest,
                             isBounded ? formatted(" to {}", highest) : " up", text);
        }
        text = formatted("{}", value);
        return {};
    };
    return {check, ""};
}

void requireEither(CLI::App& command, const CLI::Option* first, const CLI::Option* second) {
    command.parse_complete_callback([first, second] {
        if (first->empty() && second->empty())
            throw CLI::RequiredError(first->get_name() + " or " + second->get_name());
    });
}

void addModel(CLI::App& command, Arguments& to) {
    command.add_option("MODEL", to.model, "A Hugging Face folder, or NAME[@REVISION] in the Hugging Face cache")
        ->required();
    command.add_option("--adapter", to.adapter, "A LoRA adapter to merge in [any that is in the model's folder]")
        ->type_name("FOLDER");
}

void addPlanning(CLI::App& command, Arguments& to) {
    addModel(command, to);
    command.add_option("--device", to.device, "auto, cpu, cuda or cuda:N")
        ->capture_default_str()
        ->check([](const std::string& text) {
            const bool known = std::regex_match(text, std::regex{"auto|cpu|cuda(:[0-9]{1,4})?"});
            return known ? "" : "expected auto, cpu, cuda or cuda:N, found " + text;
        });
    command
        .add_option("--threads", to.threads, "How many threads compute, if the device is the CPU [one for each core]")
        ->transform(within(1, 1024));
    command
        .add_option("--weights", to.weights, "The form of the weights; fp8 and int4 compute in 16 bits [the folder's]")
        ->check(CLI::IsMember({"fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32"}));
    command
        .add_option("--context", to.context, "The most tokens in a sequence [the folder's, up to 4096 when generating]")
        ->transform(within<std::int64_t>(1));
    command
        .add_option("--sequences", to.sequences, "How many sequences the cache holds, or texts or images a pass holds")
        ->transform(within(1, 4096));
    command.add_option("--chunk", to.chunk, "The most tokens in one pass")->transform(within<std::int64_t>(1));
}

void addRunning(CLI::App& command, Arguments& to) {
    addPlanning(command, to);
    command.add_flag("--no-replay", to.noReplay, "Launch kernels one by one instead of as a CUDA graph");
}

void addCache(CLI::App& command, Arguments& to) {
    command.add_option("--cache", to.cache, "fp8 about halves a language model's KV cache [the weights' type]")
        ->check(CLI::IsMember({"fp8"}));
}

void addSpeculation(CLI::App& command, Arguments& to) {
    command
        .add_option("--speculate", to.speculate,
                    "Guess up to this many tokens ahead, and check them in one pass [0, or 7 with --draft]")
        ->transform(within(0, 15));
    command
        .add_option("--draft", to.draft, "A small model with the same tokenizer, to guess [guesses repeat the text]")
        ->type_name("MODEL");
}

void addFile(CLI::App& command, Arguments& to) {
    command.add_option("--file", to.file, "The text, in UTF-8 or marked UTF-16; - is standard input")->required();
}

void addSpecialTokens(CLI::App& command, Arguments& to) {
    command.add_flag("--no-special-tokens", to.noSpecialTokens, "Add no start or end token: the text has its own");
}

void addLineEnds(CLI::App& command, Arguments& to) {
    command.add_flag("--keep-line-ends", to.keepLineEnds, "Do not read a Windows file's CRLF as LF");
}

void addWholeText(CLI::App& command, Arguments& to) {
    addFile(command, to);
    addSpecialTokens(command, to);
    addLineEnds(command, to);
}

void addImageMemory(CLI::App& command, Arguments& to) {
    command.add_option("--image-memory", to.imageMemory, "The most memory for decoding and preparing images [1GiB]")
        ->transform(CLI::Validator{toBytes, ""})
        ->type_name("SIZE");
}

void addFootprint(CLI::App& command, Arguments& to) {
    const CLI::Validator size{toBytes, ""};
    addPlanning(command, to);
    addCache(command, to);
    addSpeculation(command, to);
    addImageMemory(command, to);
    command.add_option("--target", to.target, "Plan for a card that need not be here, such as h100 or 24GiB")
        ->excludes("--device");
    command.add_option("--budget", to.budget, "Find the longest context that fits this size, such as 12GiB")
        ->transform(size)
        ->type_name("SIZE")
        ->excludes("--context");
    command
        .add_option("--headroom", to.headroom,
                    "How much of the budget to leave for the driver and others [the driver's share]")
        ->transform(size)
        ->type_name("SIZE")
        ->needs("--budget");
}

void addGenerate(CLI::App& command, Arguments& to) {
    addRunning(command, to);
    addCache(command, to);
    addSpeculation(command, to);
    const CLI::Option* const prompt = command.add_option("--prompt", to.prompt, "The text to continue");
    const CLI::Option* const file =
        command.add_option("--prompt-file", to.file, "The same from a file; - is standard input")->excludes("--prompt");
    requireEither(command, prompt, file);
    addLineEnds(command, to);
    addSpecialTokens(command, to);
    command.add_option("--max-tokens", to.maxTokens, "The most new tokens")
        ->capture_default_str()
        ->transform(within<std::int64_t>(0));
    command.add_option("--temperature", to.temperature, "0 is greedy [the folder's]")->transform(within(0.0F));
    command.add_option("--top-k", to.topK, "Draw among this many likeliest tokens; 0 is all [the folder's]")
        ->transform(within(0));
    command.add_option("--top-p", to.topP, "Draw among the likeliest tokens that add up to this [the folder's]")
        ->transform(within(1e-9F, 1.0F));
    command
        .add_option("--repetition-penalty", to.repetitionPenalty,
                    "Above 1, discourages tokens already in the text [the folder's]")
        ->transform(within(1e-6F, 1e6F));
    command.add_option("--seed", to.seed, "Makes the draws repeatable [a new one each run]")
        ->transform(within<std::uint64_t>(0));
    command.add_flag("--profile", to.profile, "Afterwards, print each node's time and bandwidth");
    command.add_flag("--no-generation-config", to.noGenerationConfig, "Ignore the folder's sampling settings");
}

void addEncoding(CLI::App& command, Arguments& to) {
    addRunning(command, to);
    command.add_flag("--truncate", to.truncate, "Cut a text that is longer than the context, instead of failing");
}

void addTop(CLI::App& command, Arguments& to, const char* description) {
    command.add_option("--top", to.top, description)->transform(within<std::size_t>(1));
}

void addClassify(CLI::App& command, Arguments& to) {
    addEncoding(command, to);
    const CLI::Option* const file = command.add_option("--file", to.file, "For a text classifier: a text on each line");
    CLI::Option* const images =
        command.add_option("IMAGE", to.images, "Image files, or folders of them")->excludes("--file");
    addTop(command, to, "How many labels to give for each [5]");
    addImageMemory(command, to);
    requireEither(command, images, file);
}

/// CLI11 reads "[a,b]" as a list, and "[[aa]]" as its way to write "[a]". So that is how text in brackets is given to
/// it.
std::string escapeBrackets(std::string_view word) {
    const bool hasName =
        std::ranges::any_of(std::array{"--prompt=", "--prompt-file=", "--query=", "--file=", "--adapter=", "--draft="},
                            [&](const char* name) { return word.starts_with(name); });
    const std::string_view value = word.substr(hasName ? word.find('=') + 1 : 0);
    if (!value.starts_with('[') || !value.ends_with(']')) return std::string{word};
    std::string escaped{word.substr(0, word.size() - value.size())};
    for (const char character : value) escaped.append(2, character);
    return escaped;
}

/// A misspelt word comes first, since it is the likely cause of whatever CLI11 finds missing.
std::string describeMistake(const CLI::App& app, const CLI::Error& error) {
    if (const std::vector<std::string> words = app.remaining(); !words.empty()) {
        if (!words.front().starts_with('-')) return "unknown command '" + words.front() + "'";
        return "expected a command first, found '" + words.front() + "'";
    }
    for (const std::string& word : app.remaining(true)) {
        if (word.starts_with('-') && word != "--") return "unknown option '" + word + "'";
    }
    return error.what();
}

}  // namespace

std::variant<Arguments, int> parseArguments(int argc, char** argv) {
    Arguments arguments;
    CLI::App app{"Runs neural networks from a memory footprint that is known in advance.", "keel"};
    app.require_subcommand(1);
    app.set_version_flag("--version", KEEL_VERSION);
    app.failure_message([](const CLI::App* failed, const CLI::Error& error) {
        return "keel: " + escapeControls(describeMistake(*failed, error)) + " (see --help)\n";
    });
    const auto add = [&](const char* name, Command command, const char* description) -> CLI::App& {
        CLI::App& added = *app.add_subcommand(name, description);
        added.callback([&arguments, command] { arguments.command = command; });
        added.add_flag("--json", arguments.json, "Print the result as one JSON object");
        return added;
    };

    add("devices", Command::Devices, "List the devices, or say why there is no GPU");
    addFootprint(add("footprint", Command::Footprint, "State a model's memory, from its config.json alone"), arguments);
    addGenerate(add("generate", Command::Generate, "Continue a prompt"), arguments);
    CLI::App& score = add("score", Command::Score, "Give the log-probability of each token after the first");
    addRunning(score, arguments);
    addCache(score, arguments);
    addWholeText(score, arguments);
    CLI::App& embed = add("embed", Command::Embed, "Give a vector for each line of a file");
    addEncoding(embed, arguments);
    addFile(embed, arguments);
    addClassify(add("classify", Command::Classify, "Give the likeliest labels of images, or of the lines of a file"),
                arguments);
    CLI::App& rerank = add("rerank", Command::Rerank, "Order the lines of a file by how well they answer a query");
    addEncoding(rerank, arguments);
    addFile(rerank, arguments);
    rerank.add_option("--query", arguments.query, "What the lines are compared with")->required();
    addTop(rerank, arguments, "How many lines to give [all]");
    CLI::App& tokenize = add("tokenize", Command::Tokenize, "Give a text's token ids");
    addPlanning(tokenize, arguments);
    addWholeText(tokenize, arguments);

    std::vector<std::string> lastFirst;
    for (int i = argc - 1; i > 0; --i) lastFirst.push_back(escapeBrackets(argv[i]));
    try {
        app.parse(lastFirst);
    } catch (const CLI::ParseError& error) {
        std::ostringstream help;
        const int status = app.exit(error, help);
        printResult(help.str());
        return status == 0 ? 0 : badUsage;
    }
    return arguments;
}

}  // namespace keel::cli
