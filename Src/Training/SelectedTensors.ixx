module;

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Training:SelectedTensors;

import Keel.Graph;

namespace keel {

/// Some of a network's stored weights, and some of its states.
class SelectedTensors final : public WeightSource {
public:
    SelectedTensors(IExecutionContext& context, std::unique_ptr<WeightSource> weights)
        : context_(context), weights_(std::move(weights)) {}

    void addWeight(const std::string& name) { tensors_.emplace(name, TensorView{}); }
    void addState(const std::string& name, const TensorView& memory) { tensors_.emplace(name, memory); }

    std::string origin() const override { return "the trainer"; }
    bool contains(std::string_view name) const override { return tensors_.contains(name); }
    bool allowsParallelReads() const noexcept override { return false; }

    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(tensors_.size());
        for (const auto& [name, state] : tensors_) names.push_back(name);
        return names;
    }

    StoredTensor describe(std::string_view name) const override {
        const TensorView& state = find(name);
        return isState(state) ? StoredTensor{state.type, state.shape} : weights_->describe(name);
    }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const TensorView& state = find(name);
        isState(state) ? context_.download(bytes, state.as<std::byte>() + offset) : weights_->read(name, offset, bytes);
    }

private:
    static bool isState(const TensorView& tensor) { return tensor.data != nullptr; }

    const TensorView& find(std::string_view name) const {
        const auto found = tensors_.find(name);
        if (found == tensors_.end()) throw std::runtime_error("the trainer has no weight '" + std::string{name} + "'");
        return found->second;
    }

    IExecutionContext& context_;
    std::unique_ptr<WeightSource> weights_;
    std::map<std::string, TensorView, std::less<>> tensors_;
};

}  // namespace keel
