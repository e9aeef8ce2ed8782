#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

#include "Bench.h"

import Keel;

using namespace keel;

int main(int argc, char** argv) try {
    bench::Run run;
    bool json = false;
    CLI::App app{"Measures Keel. Without --model it needs a GPU, and uses full-size shapes with random weights."};
    app.add_flag("--json", json, "Print one JSON object");
    app.add_option("--only", run.only, "Run only the rows whose names start with one of these; $ ends a name")
        ->delimiter(',');
    app.add_option("--device", run.device, "auto, cpu, cuda or cuda:N");
    app.add_option("--model", run.model, "Measure decode.model and prefill.model on this folder or cached name");
    app.add_option("--weights", run.weights, "With --model")
        ->check(CLI::IsMember({"fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32"}));
    app.add_option("--threads", run.threads, "For a model on the CPU [one for each core]")->check(CLI::Range(1, 1024));
    app.add_option("--decode-tokens", run.decodeTokens, "How many tokens decoding times")->check(CLI::PositiveNumber);
    app.add_option("--save-images", run.imageFolder, "Write the JPEG files of the pipeline rows to this folder");
    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : 2;
    }

    const DeviceList list = listDevices();
    if (run.device == "auto") run.device = toString(list.devices.front());
    const DeviceSpec device = describeDevice(DeviceId::parse(run.device));
    if (!run.model.empty()) {
        bench::measureFolder(run);
    } else if (device.type == DeviceType::Cpu) {
        const auto needsNoGpu = [](const std::string& name) {
            return name.starts_with("pipeline") || name.starts_with("resnet50") || name.starts_with("general") ||
                   name.starts_with("operator");
        };
        if (!std::ranges::all_of(run.only, needsNoGpu))
            throw std::runtime_error(
                "on the CPU, name a model with --model, or ask for --only general, operator, pipeline or resnet50");
        bench::measureGeneralOperations(run);
        bench::measureResNet(run);
        bench::measurePipeline(run);
        bench::measureOperators(run);
    } else {
#if KEEL_HAS_CUDA
        bench::measureShapes(run);
        bench::measureFamilies(run);
        bench::measureRanks(run);
        bench::measureEncoders(run);
        bench::measureResNet(run);
        bench::measureTraining(run);
        bench::measureKernels(run);
        bench::measureGeneralOperations(run);
        bench::measureHistogram(run);
        bench::measureScratchpad(run);
        bench::measureLoading(run);
        bench::measurePipeline(run);
        bench::measureOperators(run);
#endif
    }
    if (run.results.empty()) throw std::runtime_error("no row has such a name");

    nlohmann::ordered_json report{{"device", device.name}};
    std::string table = device.name + "\n";
    for (const auto& [name, value, unit, beside, latency] : run.results) {
        report["results"].push_back({{"name", name}, {"value", value}, {"unit", unit}, {"beside", beside}});
        if (latency) report["results"].back()["latency"] = *latency;
        table += std::format("{:<30}{:>10.2f} {:<10}{}\n", name, value, unit, beside);
    }
    std::cout << (json ? report.dump() + "\n" : table);
} catch (const std::exception& error) {
    std::cerr << "keel-bench: " << error.what() << '\n';
    return 1;
}
