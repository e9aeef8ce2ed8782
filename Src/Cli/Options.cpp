#include "Cli/Options.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <regex>

namespace keel::cli {
namespace {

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

}  // namespace

CLI::Option* addText(CLI::App& command, const char* name, std::optional<std::string>& to, const char* description) {
    return command.add_option_function<std::string>(name, [&to](const std::string& text) { to = text; }, description);
}

void addAdapter(CLI::App& command, Arguments& to) {
    addText(command, "--adapter", to.adapter, "A LoRA adapter to merge in [any that is in the model's folder]")
        ->type_name("FOLDER");
}

void addDeviceAndSizes(CLI::App& command, Arguments& to) {
    command.add_option("--device", to.device, "auto, cpu, cuda or cuda:N, or several with commas between them")
        ->capture_default_str()
        ->check([](const std::string& text) {
            const auto isDevice = [device = std::regex{"cpu|cuda(:[0-9]{1,4})?"}](const std::string& name) {
                return std::regex_match(name, device);
            };
            const bool known = text == "auto" || std::ranges::all_of(CLI::detail::split(text, ','), isDevice);
            return known ? "" : "expected auto, cpu, cuda or cuda:N, or a list such as cuda:0,cuda:1, found " + text;
        });
    command
        .add_option("--threads", to.threads, "How many threads compute, if the device is the CPU [one for each core]")
        ->transform(within(1, 1024));
    command
        .add_option("--rank-timeout", to.rankTimeout,
                    "With several devices, the seconds that one may keep the others waiting [120]")
        ->transform(within(1, 86400));
    command
        .add_option("--weights", to.weights, "The form of the weights; fp8 and int4 compute in 16 bits [the folder's]")
        ->check(CLI::IsMember(
            {"fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block", "mxfp4", "nvfp4"}));
    command
        .add_option("--context", to.context, "The most tokens in a sequence [the folder's, up to 4096 when generating]")
        ->transform(within<std::int64_t>(1));
    command
        .add_option("--sequences", to.sequences, "How many sequences the cache holds, or texts or images a pass holds")
        ->transform(within(1, 4096));
    command.add_option("--chunk", to.chunk, "The most tokens in one pass")->transform(within<std::int64_t>(1));
}

void addModel(CLI::App& command, Arguments& to) {
    command.add_option("MODEL", to.model, "A Hugging Face folder, or NAME[@REVISION] in the Hugging Face cache")
        ->required();
}

void addPlanning(CLI::App& command, Arguments& to) {
    addModel(command, to);
    addAdapter(command, to);
    addDeviceAndSizes(command, to);
}

void addReplay(CLI::App& command, Arguments& to) {
    command.add_flag("--no-replay", to.noReplay, "Launch kernels one by one instead of as a CUDA graph");
}

void addRunning(CLI::App& command, Arguments& to) {
    addPlanning(command, to);
    addReplay(command, to);
}

void addCache(CLI::App& command, Arguments& to) {
    command.add_option("--cache", to.cache, "fp8 about halves a language model's KV cache [the weights' type]")
        ->check(CLI::IsMember({"fp8"}));
    command
        .add_option("--cache-tokens", to.cacheTokens, "The KV cache that all sequences share [a full context for each]")
        ->transform(within<std::int64_t>(1));
    command
        .add_option("--snapshots", to.snapshots,
                    "With recurrent layers, the states kept for later prompts to start from [8 more than sequences]")
        ->transform(within(0, 16384));
}

void addSpeculation(CLI::App& command, Arguments& to) {
    command
        .add_option("--speculate", to.speculate,
                    "Guess up to this many tokens ahead, and check them in one pass [0, or 7 with --draft]")
        ->transform(within(0, 15));
    addText(command, "--draft", to.draft, "A small model with the same tokenizer, to guess [guesses repeat the text]")
        ->type_name("MODEL");
}

void addImageMemory(CLI::App& command, Arguments& to) {
    command.add_option("--image-memory", to.imageMemory, "The most memory for decoding and preparing images [1GiB]")
        ->transform(CLI::Validator{toBytes, ""})
        ->type_name("SIZE");
}

void addChatTemplate(CLI::App& command, Arguments& to) {
    addText(command, "--chat-template", to.chatTemplate, "A Jinja template [the folder's]")->type_name("FILE");
}

CLI::Option* addBudget(CLI::App& command, Arguments& to, const char* description) {
    const CLI::Validator size{toBytes, ""};
    CLI::Option* const budget = command.add_option("--budget", to.budget, description)->transform(size);
    command
        .add_option("--headroom", to.headroom,
                    "How much of the budget to leave for the driver and others [the driver's share]")
        ->transform(size)
        ->type_name("SIZE")
        ->needs(budget);
    return budget->type_name("SIZE");
}

}  // namespace keel::cli
