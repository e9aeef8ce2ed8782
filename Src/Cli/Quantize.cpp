// The command that writes a quantized copy of a model.

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Terminal.h"

#include "Cli/Running.h"

namespace keel::cli {
namespace {

std::size_t bytesOfWeights(const std::filesystem::path& folder) {
    const SafeTensors weights{folder};
    std::size_t bytes = 0;
    for (const std::string& name : weights.names()) {
        const StoredTensor tensor = weights.describe(name);
        bytes += tensor.shape.elements() * sizeOf(tensor.type);
    }
    return bytes;
}

/// A signal is noted and then thrown, so that nothing is left half written.
void save(const ModelFiles& files, const std::string& output, Quantization quantization) {
    std::signal(SIGXFSZ, SIG_IGN);  // A limit on files' sizes is then reported, as a full disk is.
    const Interruption fromKeyboard;
    const Interruption fromScheduler{SIGTERM};
    std::optional<Interruption> fromHangUp;
    if (!Interruption::isIgnored(SIGHUP)) fromHangUp.emplace(SIGHUP);
    ProgressBar progress{"quantizing"};
    saveQuantized(files, output, quantization, [&](std::size_t done, std::size_t total) {
        if (Interruption::hasHappened()) {
            printMessage("stopped, with nothing written");
            throw ReportedFailure{128 + SIGINT};
        }
        progress.show(done, total);
    });
}

}  // namespace

void quantize(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const std::string& output = arguments.output;
    save(files, output, generatorOptionsOf(arguments).quantization);
    const std::size_t before = bytesOfWeights(files.base());
    const std::size_t after = bytesOfWeights(output);
    const std::string& format = arguments.weights.value();
    if (arguments.json)
        return printJson({{"output", output}, {"weightFormat", format}, {"bytes", after}, {"originalBytes", before}});
    printResult(formatted("wrote {} in {}: {}, from {}\n", escapeControls(output), format, formatBytes(after),
                          formatBytes(before)));
}

}  // namespace keel::cli
