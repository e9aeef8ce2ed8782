#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <format>
#include <fstream>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"

import Keel;

namespace keel::bench {
namespace {

namespace fs = std::filesystem;

// Llama-3.1-8B.
constexpr std::int64_t vocabulary = 128256;
constexpr std::int64_t width = 4096;
constexpr std::int64_t hiddenWidth = 14336;
constexpr std::int64_t keyWidth = 1024;
constexpr int layers = 32;

struct Tensor {
    std::string name;
    std::vector<std::int64_t> extents;
    std::size_t firstWord = 0;  ///< In the file's data, of 64-bit words.
    std::size_t words = 0;
};

std::vector<Tensor> listTensors() {
    std::vector<Tensor> tensors;
    const auto add = [&](const std::string& name, const std::vector<std::int64_t>& extents) {
        const std::size_t firstWord = tensors.empty() ? 0 : tensors.back().firstWord + tensors.back().words;
        tensors.push_back(
            {name + ".weight", extents, firstWord, static_cast<std::size_t>(TensorShape{extents}.elements() / 4)});
    };
    add("model.embed_tokens", {vocabulary, width});
    for (int layer = 0; layer < layers; ++layer) {
        const std::string block = std::format("model.layers.{}.", layer);
        for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(block + name, {width});
        for (const char* name : {"self_attn.q_proj", "self_attn.o_proj"}) add(block + name, {width, width});
        for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add(block + name, {keyWidth, width});
        for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(block + name, {hiddenWidth, width});
        add(block + "mlp.down_proj", {width, hiddenWidth});
    }
    add("model.norm", {width});
    add("lm_head", {vocabulary, width});
    return tensors;
}

/// Four small bf16 values that depend on their place.
std::uint64_t wordAt(std::size_t index) {
    return (index * 0x9e3779b97f4a7c15 & 0x80ff80ff80ff80ff) | 0x3c003c003c003c00;
}

/// Unlike SafeTensors::write, this does not wait for the disk.
void writeCheckpoint(const fs::path& folder, const std::vector<Tensor>& tensors) {
    std::ofstream{folder / "config.json"} << nlohmann::json{{"model_type", "llama"},
                                                            {"dtype", "bfloat16"},
                                                            {"vocab_size", vocabulary},
                                                            {"hidden_size", width},
                                                            {"intermediate_size", hiddenWidth},
                                                            {"num_hidden_layers", layers},
                                                            {"num_attention_heads", 32},
                                                            {"num_key_value_heads", 8},
                                                            {"max_position_embeddings", 131072},
                                                            {"tie_word_embeddings", false}};
    nlohmann::json entries;
    for (const auto& [name, extents, first, words] : tensors) {
        entries[name] = {{"dtype", "BF16"}, {"shape", extents}, {"data_offsets", {8 * first, 8 * (first + words)}}};
    }
    std::string header = entries.dump();
    header.resize((header.size() + 7) / 8 * 8, ' ');

    std::ofstream file{folder / "model.safetensors", std::ios::binary};
    const auto append = [&](std::span<const std::uint64_t> words) {
        file.write(reinterpret_cast<const char*>(words.data()), static_cast<std::streamsize>(words.size_bytes()));
    };
    append(std::vector<std::uint64_t>{header.size()});
    file << header;
    const std::size_t end = tensors.back().firstWord + tensors.back().words;
    std::vector<std::uint64_t> piece;
    for (std::size_t first = 0; first < end && file; first += piece.size()) {
        piece.resize(std::min<std::size_t>(1 << 20, end - first));
        for (std::size_t i = 0; i < piece.size(); ++i) piece[i] = wordAt(first + i);
        append(piece);
    }
    if (!file.flush()) {
        throw std::runtime_error(std::format("{} has no room for {}", folder.string(), formatBytes(8 * end)));
    }
}

void checkLoaded(const Network& network, const Tensor& tensor) {
    std::vector<std::uint64_t> words(tensor.words);
    network.context().download(std::as_writable_bytes(std::span{words}), network.view(tensor.name).data);
    std::size_t index = tensor.firstWord;
    for (const std::uint64_t word : words) {
        if (word != wordAt(index++)) throw std::runtime_error(std::format("'{}' was loaded wrongly", tensor.name));
    }
}

}  // namespace

void measureLoading(Run& run) {
    // It takes 16 GB of disk, so it has to be asked for.
    if (!run.wants("load.8b") || std::ranges::count(run.only, "") > 0) return;
    const std::vector<Tensor> tensors = listTensors();
    const TemporaryFolder folder;
    writeCheckpoint(folder.path, tensors);

    // Each load has a new context, so that it pays for pinning as well as for allocating.
    const DeviceId device = DeviceId::parse(run.device);
    Graph graph{describeDevice(device)};
    for (const Tensor& tensor : tensors) graph.weight(tensor.name, DType::BF16, TensorShape{tensor.extents});
    const Plan plan{graph};
    const double seconds = median(3, [&] {
        const auto context = makeContext(device);
        const Clock::time_point start = Clock::now();
        const Network network{*context, plan, SafeTensors{folder.path}};
        const double taken = secondsBetween(start, Clock::now());
        for (std::size_t i = 1; i < tensors.size(); i += 22) checkLoaded(network, tensors[i]);
        return taken;
    });

    const auto generatorSeconds = [&](Quantization quantization) {
        return median(1, [&] {
            const auto context = makeContext(device);
            const Clock::time_point start = Clock::now();
            const Generator generator{*context, folder.path, {.quantization = quantization}};
            return secondsBetween(start, Clock::now());
        });
    };
    const double rate = static_cast<double>(plan.footprint().weights) / seconds;
    run.add({"load.8b", rate / 1e9, "GB/s",
             std::format("{} link; a whole generator takes {:.2f} s, in FP8 {:.2f} s and in four bits {:.2f} s",
                         shareOfBandwidth(rate, uploadRate(device.index)), generatorSeconds(Quantization::None),
                         generatorSeconds(Quantization::Fp8), generatorSeconds(Quantization::Int4))});
}

}  // namespace keel::bench
