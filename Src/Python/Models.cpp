// What every kind of model shares: devices, options and footprints.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Python/Bindings.h"

import Keel.ByName;

namespace keel::python {
namespace {

namespace fs = std::filesystem;

ModelFiles filesOf(const fs::path& name, const std::optional<fs::path>& adapter) {
    return {folderOf(name), adapter ? std::optional{folderOf(*adapter)} : std::nullopt};
}

/// The options of a generator or an encoder that have the same names in each.
template <class Options>
Options commonOptionsOf(Keywords& keywords) {
    Options options{.onProgress = [](std::size_t, std::size_t) { checkInterrupts(); }};
    if (const auto weights = keywords.take<std::string>("weights")) options.setWeights(*weights);
    return options;
}

nb::dict footprintOf(const fs::path& name, std::string_view targetName, int rank, int ranks, const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{name, keywords};
    const DeviceSpec target =
        asRank(withoutGil([&] { return describeTarget(targetName, source.threads); }), {rank, ranks});
    const ModelConfig model = withoutGil([&] { return ModelConfig::read(source.files); });
    if (rank == 0) withoutGil([&] { checkModel(source.files); });
    if (model.generatesByDefault()) {
        const GeneratorOptions options = serviceOptionsOf(keywords).generator;
        if (options.draft) {
            const fs::path draft = folderOf(nb::cast<fs::path>(given["draft"]));
            withoutGil([&] { checkModel(draft, {.takesText = false}); });
        }
        return fieldsOf(withoutGil([&] { return Generator::footprint(target, model, options); }), target);
    }
    if (model.spec().imageEncoder) {
        const ImageClassifierOptions options = imageOptionsOf(keywords);
        return fieldsOf(withoutGil([&] { return ImageClassifier::footprint(target, model, options); }), target);
    }
    const TextEncoderOptions options = textOptionsOf(keywords);
    return fieldsOf(withoutGil([&] { return TextEncoder::footprint(target, model, options); }), target);
}

std::optional<std::int64_t> longestContext(const fs::path& name, std::string_view targetName,
                                           std::optional<std::size_t> budget, int ranks, const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{name, keywords};
    const GeneratorOptions options = serviceOptionsOf(keywords).generator;
    return withoutGil([&] {
        const DeviceSpec target = asRank(describeTarget(targetName, source.threads), {0, ranks});
        const std::size_t spare =
            target.memoryBytes - std::min(driverShare(target) + ncclShare(target), target.memoryBytes);
        return Generator::longestContext(target, ModelConfig::read(source.files), budget.value_or(spare), options);
    });
}

std::optional<int> fewestRanks(const fs::path& name, std::string_view targetName, const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{name, keywords};
    const GeneratorOptions options = serviceOptionsOf(keywords).generator;
    return withoutGil([&] {
        const DeviceSpec card = describeTarget(targetName, source.threads);
        return Generator::fewestRanks(card, ModelConfig::read(source.files), options);
    });
}

nb::tuple describeLaunchedRank() {
    const Rank rank = launchedRank().value_or(Rank{});
    return nb::make_tuple(rank.index, rank.count);
}

void follow(const fs::path& name, std::string_view device, const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{name, keywords};
    withoutGil([&] {
        Generator::follow(*contextOn(device, source.group, true), source.files,
                          {.onProgress = [](std::size_t, std::size_t) { checkInterrupts(); }});
    });
}

void quantize(const fs::path& name, const fs::path& output, std::string_view weights) {
    const ModelFiles files = filesOf(name, std::nullopt);
    GeneratorOptions options;
    options.setWeights(weights);
    withoutGil([&] {
        saveQuantized(files, output, options.quantization, [](std::size_t, std::size_t) { checkInterrupts(); });
    });
}

nb::list describeDevices() {
    nb::list all;
    for (const DeviceId device : withoutGil(listDevices).devices) {
        const DeviceSpec spec = withoutGil([&] { return describeDevice(device); });
        all.append(nb::make_tuple(toString(device), spec.name, spec.memoryBytes));
    }
    return all;
}

}  // namespace

GroupOptions groupOptionsOf(int threads, std::optional<double> seconds) {
    if (!seconds) return {.cpuThreads = threads};
    constexpr int aDay = 86400;
    require(*seconds > 0 && *seconds <= aDay, "expected a rank_timeout above 0 and up to {} seconds, found {}", aDay,
            *seconds);
    return {threads, std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>{*seconds})};
}

ModelSource::ModelSource(const fs::path& name, Keywords& keywords)
    : files(filesOf(name, keywords.take<fs::path>("adapter"))),
      threads(keywords.take<int>("threads").value_or(0)),
      group(groupOptionsOf(threads, keywords.take<double>("rank_timeout"))),
      joinsLaunched(keywords.take<bool>("launched").value_or(false)) {
    constexpr int mostThreads = 1024;
    require(threads >= 0 && threads <= mostThreads, "expected up to {} threads, found {}", mostThreads, threads);
}

std::unique_ptr<IExecutionContext> ModelSource::makeContext(std::string_view device) const {
    return contextOn(device, group, joinsLaunched);
}

ServiceOptions serviceOptionsOf(Keywords& keywords) {
    // A caller's list of prompts is in memory already, so nothing is gained by refusing part of it.
    constexpr std::size_t longestQueue = 1 << 20;
    ServiceOptions options{commonOptionsOf<GeneratorOptions>(keywords), longestQueue};
    GeneratorOptions& generator = options.generator;
    generator.context = keywords.take<std::int64_t>("context");
    generator.sequences = keywords.take<int>("sequences").value_or(generator.sequences);
    generator.chunk = keywords.take<std::int64_t>("chunk");
    generator.cacheTokens = keywords.take<std::int64_t>("cache_tokens");
    generator.snapshots = keywords.take<int>("snapshots");
    generator.speculativeTokens = keywords.take<int>("speculate");
    if (const auto draft = keywords.take<fs::path>("draft")) generator.draft.emplace(folderOf(*draft));
    if (const auto cache = keywords.take<std::string>("cache")) {
        require(*cache == "fp8", "'cache' must be 'fp8', not '{}'", *cache);
        generator.cacheQuantization = Quantization::Fp8;
    }
    options.chatTemplate = keywords.take<std::string>("chat_template");
    options.usesGenerationConfig = keywords.take<bool>("generation_config").value_or(true);
    options.warmsUp = keywords.take<bool>("warm_up").value_or(false);
    keywords.finish("a language model");
    return options;
}

TextEncoderOptions textOptionsOf(Keywords& keywords) {
    auto options = commonOptionsOf<TextEncoderOptions>(keywords);
    options.context = keywords.take<std::int64_t>("context");
    options.sequences = keywords.take<int>("sequences");
    options.chunk = keywords.take<std::int64_t>("chunk");
    keywords.finish("a text encoder");
    return options;
}

ImageClassifierOptions imageOptionsOf(Keywords& keywords) {
    ImageClassifierOptions options{commonOptionsOf<ImageEncoderOptions>(keywords)};
    options.model.batch = keywords.take<int>("sequences");
    options.imageMemory = keywords.take<std::size_t>("image_memory").value_or(options.imageMemory);
    keywords.finish("an image classifier");
    return options;
}

nb::dict fieldsOf(const Footprint& footprint, const DeviceSpec& target) {
    nb::dict fields;
    fields["target"] = target.name;
    fields["weights"] = footprint.weights;
    fields["state"] = footprint.state;
    fields["activations"] = footprint.activations;
    fields["scratch"] = footprint.scratch;
    fields["workspace"] = footprint.workspace;
    fields["total"] = footprint.total();
    fields["load_staging"] = footprint.loadStaging;
    fields["images"] = footprint.images;
    fields["peak"] = footprint.peak();
    fields["pinned"] = footprint.pinned;
    fields["host_images"] = footprint.hostImages;
    fields["driver"] = driverShare(target);
    fields["nccl"] = ncclShare(target);
    fields["capacity"] = target.memoryBytes;
    fields["fits"] = footprint.fits(target);
    return fields;
}

void bindModels(nb::module_& module) {
    module.def("devices", describeDevices);
    module.def("footprint", footprintOf, "model"_a, "target"_a, "rank"_a, "ranks"_a, "options"_a);
    module.def("longest_context", longestContext, "model"_a, "target"_a, "budget"_a.none(), "ranks"_a, "options"_a);
    module.def("fewest_ranks", fewestRanks, "model"_a, "target"_a, "options"_a);
    module.def("launched_rank", describeLaunchedRank);
    module.def("follow", follow, "model"_a, "device"_a, "options"_a);
    module.def("quantize", quantize, "model"_a, "output"_a, "weights"_a);
}

}  // namespace keel::python
