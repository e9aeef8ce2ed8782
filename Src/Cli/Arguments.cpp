#include "Cli/Arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <sstream>
#include <string_view>

#include "Cli/Examples.h"
#include "Cli/Families.h"
#include "Cli/Launch.h"
#include "Cli/Options.h"
#include "Cli/Output.h"

namespace keel::cli {
namespace {

constexpr int badUsage = 2;

void requireAnyOf(CLI::App& command, const std::vector<const CLI::Option*>& options) {
    command.parse_complete_callback([options] {
        if (!std::ranges::all_of(options, &CLI::Option::empty)) return;
        const auto nameOf = [](const CLI::Option* option) { return option->get_name(); };
        throw CLI::RequiredError(CLI::detail::join(options, nameOf, " or "));
    });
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

std::string readRanks(std::string& text) {
    if (text != "fewest") return within(1, 1024)(text);
    text = "0";
    return {};
}

void addFootprint(CLI::App& command, Arguments& to) {
    addPlanning(command, to);
    addCache(command, to);
    addSpeculation(command, to);
    addImageMemory(command, to);
    command.add_option("--target", to.target, "Plan for a card that need not be here, such as h100 or 24GiB")
        ->excludes("--device");
    command.add_option("--ranks", to.ranks, "Split it over this many such devices, or over the fewest that fit")
        ->transform(CLI::Validator{readRanks, ""})
        ->type_name("N|fewest");
    addBudget(command, to, "Find the longest context that fits this size, or with --train the fastest step");
    addTrainingFootprint(command, to);
    command.parse_complete_callback([&to] {
        if (to.budget && to.context && !to.train) throw CLI::ExcludesError("--context", "--budget");
        if (to.ranks == 0 && to.budget) throw CLI::ExcludesError("--ranks fewest", "--budget");
        if (to.ranks && to.device.find(',') != std::string::npos)
            throw CLI::ExcludesError("--ranks", "a list of devices");
    });
}

CLI::Option* addConversation(CLI::App& command, Arguments& to) {
    addChatTemplate(command, to);
    command.add_flag("--think,!--no-think", to.think, "Whether a model that can reason first does [the template's]");
    addText(command, "--reasoning-effort", to.reasoningEffort,
            "How long a model such as gpt-oss reasons [the template's]")
        ->check(CLI::IsMember({"none", "minimal", "low", "medium", "high", "xhigh"}));
    return addText(command, "--messages", to.messages, "A JSON object with OpenAI's messages, and perhaps tools")
        ->type_name("FILE");
}

void addSystem(CLI::App& command, Arguments& to) {
    addText(command, "--system", to.system, "A system message to begin with")->excludes("--messages");
}

void addGenerationConfig(CLI::App& command, Arguments& to) {
    command.add_flag("--no-generation-config", to.noGenerationConfig, "Ignore the folder's decoding settings");
}

void addSampling(CLI::App& command, Arguments& to) {
    command.add_option("--temperature", to.temperature, "0 is greedy [the folder's]")->transform(within(0.0F));
    command.add_option("--top-k", to.topK, "Draw among this many likeliest tokens; 0 is all [the folder's]")
        ->transform(within(0));
    command.add_option("--top-p", to.topP, "Draw among the likeliest tokens that add up to this [the folder's]")
        ->transform(within(1e-9F, 1.0F));
    command.add_option("--min-p", to.minP, "Draw among tokens with this share of the likeliest's odds [the folder's]")
        ->transform(within(0.0F, 1.0F));
    command.add_option("--seed", to.seed, "Makes the draws repeatable [a new one each run]")
        ->transform(within<std::uint64_t>(0));
}

void addSteering(CLI::App& command, Arguments& to) {
    command
        .add_option("--repetition-penalty", to.repetitionPenalty,
                    "Above 1, discourages tokens already in the text [the folder's]")
        ->transform(within(1e-6F, 1e6F));
    command.add_option("--presence-penalty", to.presencePenalty, "Taken from the logit of a token already generated")
        ->transform(within(-1e6F, 1e6F));
    command.add_option("--frequency-penalty", to.frequencyPenalty, "The same, for each time that it was")
        ->transform(within(-1e6F, 1e6F));
    addRepeatable(command, "--logit-bias", to.biases, "Add to a token's logit; repeat it for more")
        ->delimiter('=')
        ->type_name("ID=BIAS");
    addRepeatable(command, "--ban", to.bannedTokens, "Never draw this token; repeat it for more")
        ->transform(within(0))
        ->type_name("ID");
}

void addDecoding(CLI::App& command, Arguments& to) {
    addRunning(command, to);
    addCache(command, to);
    addSpeculation(command, to);
    command.add_option("--max-tokens", to.maxTokens, "The most new tokens [a whole answer, or 128 of a continuation]")
        ->transform(within<std::int64_t>(0));
    command.add_option("--min-tokens", to.minTokens, "The fewest [the folder's]")->transform(within<std::int64_t>(0));
    addRepeatable(command, "--stop", to.stopStrings, "End before this text; repeat it for more [the folder's]");
    addSampling(command, to);
    addSteering(command, to);
    addText(command, "--schema", to.schema, "Answer in JSON that follows this JSON Schema")->type_name("FILE");
    addText(command, "--regex", to.regex, "Answer with a match of this regular expression")->excludes("--schema");
    addGenerationConfig(command, to);
}

void addGenerate(CLI::App& command, Arguments& to) {
    const CLI::Option* const prompt =
        addText(command, "--prompt", to.prompt, "A user's message, or with no chat template a text to continue");
    const CLI::Option* const file =
        command.add_option("--prompt-file", to.file, "The same from a file; - is standard input")->excludes("--prompt");
    CLI::Option* const messages = addConversation(command, to)->excludes("--prompt", "--prompt-file");
    requireAnyOf(command, {prompt, file, messages});
    addSystem(command, to);
    command.add_flag("--raw", to.raw, "Continue the text as it stands, with no chat template");
    addSpecialTokens(command, to);
    for (const char* const raw : {"--raw", "--no-special-tokens"}) {
        command.get_option(raw)->excludes("--messages", "--system", "--chat-template", "--think", "--reasoning-effort");
    }
    addLineEnds(command, to);
    addDecoding(command, to);
    command.add_option("--logprobs", to.logProbs, "Give each token's log-probability, with this many alternatives")
        ->transform(within(0, 20))
        ->needs("--json");
    command.add_flag("--profile", to.profile, "Afterwards, print each node's time and bandwidth");
}

void addChat(CLI::App& command, Arguments& to) {
    addConversation(command, to);
    addSystem(command, to);
    addDecoding(command, to);
}

void addTokenize(CLI::App& command, Arguments& to) {
    addPlanning(command, to);
    addWholeText(command, to);
    const CLI::Option* const file = command.get_option("--file")->required(false);
    requireAnyOf(command, {file, addConversation(command, to)->excludes("--file")});
    for (const char* const name : {"--chat-template", "--think", "--reasoning-effort"})
        command.get_option(name)->needs("--messages");
    command.add_flag("--offsets", to.offsets, "Also give each token's bytes in the text, and its word")
        ->excludes("--messages");
}

void addServe(CLI::App& command, Arguments& to) {
    command.add_option("MODEL", to.models, "Hugging Face folders, or names in the Hugging Face cache")->required();
    command.add_option("--host", to.host, "The address to listen on. Beyond loopback it needs an API key")
        ->capture_default_str();
    command.add_option("--port", to.port, "0 is any that is free")->capture_default_str()->transform(within(0, 65535));
    addText(command, "--api-key-file", to.apiKeyFile, "Holds the key that clients must send [$KEEL_API_KEY]")
        ->type_name("FILE");
    addRepeatable(command, "--allow-origin", to.allowedOrigins, "A web page's origin to answer; repeat it for more");
    addRepeatable(command, "--allow-host", to.allowedHosts, "Another name that clients reach this server by");
    command.add_option("--queue", to.queue, "How many requests may wait for a model")
        ->transform(within<std::size_t>(0, 1 << 20));
    command.add_option("--client-timeout", to.clientTimeout, "Seconds to send a request, or to read an answer")
        ->capture_default_str()
        ->transform(within(1, 86400));
    addAdapter(command, to);
    addDeviceAndSizes(command, to);
    addReplay(command, to);
    addCache(command, to);
    addSpeculation(command, to);
    addChatTemplate(command, to);
    addGenerationConfig(command, to);
    addImageMemory(command, to);
}

void addQuantize(CLI::App& command, Arguments& to) {
    addModel(command, to);
    command.add_option("--weights", to.weights, "The form to give the matrices of the blocks")
        ->required()
        ->check(CLI::IsMember({"fp8", "int4", "int4-g64", "int4-g32"}));
    command.add_option("--output", to.output, "The folder to make")->required()->type_name("FOLDER");
}

void addEncoding(CLI::App& command, Arguments& to) {
    addRunning(command, to);
    command.add_flag("--truncate", to.truncate, "Cut a text that is longer than the context, instead of failing");
}

void addTextEmbedding(CLI::App& command, Arguments& to) {
    addText(command, "--prompt", to.prompt, "A text to put ahead of each line [the folder's default]");
    addText(command, "--prompt-name", to.promptName, "Or one of the folder's, such as query")->excludes("--prompt");
    command.add_option("--dimensions", to.dimensions, "Keep only this many of each vector's numbers [the folder's]")
        ->transform(within<std::int64_t>(1));
    command.add_flag("--normalize", to.normalize, "Then scale each vector to a length of one");
    command.add_flag("--tokens", to.tokens, "Give a vector for each token")->excludes("--dimensions", "--normalize");
    for (const char* const name : {"--prompt", "--prompt-name", "--dimensions", "--normalize", "--tokens"})
        command.get_option(name)->needs("--file");
}

void addTop(CLI::App& command, Arguments& to, const char* description) {
    command.add_option("--top", to.top, description)->transform(within<std::size_t>(1));
}

void addLinesOrImages(CLI::App& command, Arguments& to) {
    addEncoding(command, to);
    const CLI::Option* const file =
        command.add_option("--file", to.file, "For a text model: a text on each line; - is standard input");
    const CLI::Option* const images =
        command.add_option("IMAGE", to.images, "Image files, or folders of them")->excludes("--file");
    addImageMemory(command, to);
    requireAnyOf(command, {images, file});
}

void addClassify(CLI::App& command, Arguments& to) {
    addLinesOrImages(command, to);
    addTop(command, to, "How many labels to give for each [5]");
    addText(command, "--aggregation", to.aggregation, "How a token classifier's labels become entities [simple]")
        ->check(CLI::IsMember({"simple", "first", "average", "max", "none"}))
        ->needs("--file")
        ->excludes("--top");
}

/// CLI11 reads "[a,b]" as a list, and "[[aa]]" as its way to write "[a]". So that is how text in brackets is given to
/// it.
std::string escapeBrackets(std::string_view word) {
    const bool hasName = word.starts_with("--");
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
    app.get_formatter()->enable_footer_formatting(false);
    app.set_version_flag("--version", KEEL_VERSION);
    app.failure_message([](const CLI::App* failed, const CLI::Error& error) {
        return "keel: " + escapeControls(describeMistake(*failed, error)) + " (see --help)\n";
    });
    app.footer([] { return tableOfFamilies() + '\n' + examplesOf({}); });
    const auto add = [&](const char* name, Command command, const char* description) -> CLI::App& {
        CLI::App& added = *app.add_subcommand(name, description);
        added.footer(examplesOf(name));
        added.callback([&arguments, command] { arguments.command = command; });
        added.add_flag("--json", arguments.json, "Print the result as one JSON object");
        return added;
    };

    add("devices", Command::Devices, "List the devices, or say why there is no GPU");
    addFootprint(add("footprint", Command::Footprint, "State a model's memory, even from its config.json alone"),
                 arguments);
    addGenerate(add("generate", Command::Generate, "Answer a prompt, or continue a text"), arguments);
    addChat(add("chat", Command::Chat, "Talk with a model"), arguments);
    addServe(add("serve", Command::Serve, "Serve models over HTTP, with OpenAI's API"), arguments);
    CLI::App& score = add("score", Command::Score, "Give the log-probability of each token after the first");
    addRunning(score, arguments);
    addCache(score, arguments);
    addWholeText(score, arguments);
    score.add_option("--stride", arguments.stride, "How far apart the windows of a long text start [half the context]")
        ->transform(within<std::int64_t>(1));
    CLI::App& embed = add("embed", Command::Embed, "Give a vector for each image, or for each line of a file");
    addLinesOrImages(embed, arguments);
    addTextEmbedding(embed, arguments);
    addClassify(add("classify", Command::Classify, "Give the likeliest labels of images, or of the lines of a file"),
                arguments);
    CLI::App& rerank = add("rerank", Command::Rerank, "Order the lines of a file by how well they answer a query");
    addEncoding(rerank, arguments);
    addFile(rerank, arguments);
    rerank.add_option("--query", arguments.query, "What the lines are compared with")->required();
    addTop(rerank, arguments, "How many lines to give [all]");
    addTokenize(add("tokenize", Command::Tokenize, "Give the token ids of a text or a conversation"), arguments);
    addQuantize(add("quantize", Command::Quantize, "Write a quantized copy of a model"), arguments);
    addTrain(add("train", Command::Train, "Fine-tune a language model or a text classifier on a file"), arguments);

    std::vector<std::string> lastFirst;
    for (int i = argc - 1; i > 0; --i) lastFirst.push_back(escapeBrackets(argv[i]));
    try {
        app.parse(lastFirst);
    } catch (const CLI::ParseError& error) {
        std::ostringstream help;
        std::ostringstream mistake;
        const int status = app.exit(error, help, mistake);
        if (isLaterRank()) {
            letFirstRankReport();
        } else {
            printResult(help.str());
            std::fputs(mistake.str().c_str(), stderr);
        }
        return status == 0 ? 0 : badUsage;
    }
    return arguments;
}

}  // namespace keel::cli
