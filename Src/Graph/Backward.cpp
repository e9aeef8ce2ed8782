module;

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Graph;

import :Internals;

namespace keel {

// Unless these are instantiated first, GCC 15 deletes the copy constructors of the imported structs that hold them.
static_assert(std::is_copy_constructible_v<Launch> && std::is_copy_constructible_v<GradientRule>);

/// Visits the nodes last to first, and keeps the sum of what each value has been given.
class BackwardPass {
public:
    BackwardPass(const Value& loss, const detail::GradientArithmetic& arithmetic)
        : graph_(loss.graph()), data_(*graph_.data_), arithmetic_(arithmetic), loss_(loss) {
        require(data_.rulePrefix.empty(), "a gradient rule cannot itself ask for gradients");
    }
    BackwardPass(const BackwardPass&) = delete;
    BackwardPass& operator=(const BackwardPass&) = delete;
    ~BackwardPass() {
        data_.rulePrefix.clear();
        data_.forgotten.clear();
    }

    std::vector<Value> run(std::span<const Value> by, const GradientOptions& options) {
        const detail::GraphRollback rollback{graph_};
        const std::size_t forwardNodes = data_.nodes.size();
        findWanted(by);
        findUses();
        for (const std::string& block : options.recomputed) forgetBlock(data_, block, loss_.index_);

        data_.rulePrefix = "backward.";
        begin(options.upstream);
        const std::multimap<std::size_t, std::size_t> wholeAfter = firstUsersOf(by);
        for (std::size_t node = forwardNodes; node-- > 0;) {
            visit(node);
            data_.rulePrefix = "backward.";
            for (auto [entry, end] = wholeAfter.equal_range(node); options.onGradient && entry != end; ++entry) {
                options.onGradient(entry->second, of(by[entry->second]));
            }
        }

        std::vector<Value> gradients;
        gradients.reserve(by.size());
        std::set<int> taken;
        for (const Value& value : by) {
            // A sum hands one gradient to both of its terms, and each must be able to become an output.
            const Value gradient = of(value);
            const bool isOwn =
                data_.tensors[gradient.index_].role == Role::Activation && taken.insert(gradient.index_).second;
            gradients.push_back(isOwn ? gradient : arithmetic_.cast(gradient, gradient.type()));
        }
        return gradients;
    }

    Value of(const Value& value) {
        if (!hasGradient(value))
            sums_.emplace(value.index_, arithmetic_.filled(graph_, typeOf(value), value.shape(), 0));
        return sums_.at(value.index_);
    }

    bool hasGradient(const Value& value) const { return sums_.contains(graph_.indexOf(value)); }
    bool isLoss(const Value& value) const { return startsAtOne_ && graph_.indexOf(value) == loss_.index_; }
    bool wants(const Value& value) const { return wanted_.contains(graph_.indexOf(value)); }
    void skip(const Value& operand) { owed_.erase(graph_.indexOf(operand)); }

    void add(const Value& operand, const Value& gradient) {
        graph_.indexOf(gradient);
        if (gradient.shape() != operand.shape() || !isFloating(gradient.type())) {
            refuse("node '{}': the gradient of {} {} cannot be {} {}", node_, toString(operand.type()),
                   toString(operand.shape()), toString(gradient.type()), toString(gradient.shape()));
        }
        if (!wants(operand)) return;
        const DType type = typeOf(operand);
        const Value term = gradient.type() == type ? gradient : arithmetic_.cast(gradient, type);
        const std::optional<Value> sum = takeSum(operand);
        sums_.emplace(operand.index_, sum ? arithmetic_.add(*sum, term) : term);
        skip(operand);
    }

    std::optional<Value> takeSum(const Value& operand) {
        auto entry = sums_.extract(graph_.indexOf(operand));
        if (entry.empty()) return std::nullopt;
        owed_.insert(operand.index_);
        return entry.mapped();
    }

private:
    DType typeOf(const Value& value) const {
        return data_.tensors[value.index_].role == Role::Weight ? DType::F32 : value.type();
    }

    bool isAnyWanted(const std::vector<int>& tensors) const {
        return std::ranges::any_of(tensors, [&](int tensor) { return wanted_.contains(tensor); });
    }

    /// The values that depend on those asked about.
    void findWanted(std::span<const Value> by) {
        for (const Value& value : by) {
            const int index = graph_.indexOf(value);
            require(data_.differentiable.contains(index),
                    "'{}' has no gradient: it is no parameter, and requireGradient was not called for it",
                    data_.tensors[index].name);
            wanted_.insert(index);
        }
        for (const Node& node : data_.nodes) {
            if (!isAnyWanted(node.used)) continue;
            for (const int output : node.outputs) {
                if (data_.differentiable.contains(output)) wanted_.insert(output);
            }
        }
    }

    void findUses() {
        firstUser_.resize(data_.tensors.size());
        for (std::size_t node = data_.nodes.size(); node-- > 0;) {
            for (const int tensor : data_.nodes[node].used) firstUser_[tensor] = node;
            for (const int tensor : data_.nodes[node].updated) lastUpdater_.emplace(tensor, node);
        }
    }

    /// Each value's place in the list, under the first node that uses it, or under the first of all if none does.
    std::multimap<std::size_t, std::size_t> firstUsersOf(std::span<const Value> by) const {
        std::multimap<std::size_t, std::size_t> places;
        for (std::size_t i = 0; i < by.size(); ++i) places.emplace(firstUser_[by[i].index_], i);
        return places;
    }

    void begin(const std::optional<Value>& upstream) {
        node_ = data_.tensors[loss_.index_].name;
        if (!isFloating(loss_.type()) || (!upstream && loss_.shape().elements() != 1)) {
            refuse("a loss is one floating number, and '{}' is {}", node_, describe(data_.tensors[loss_.index_]));
        }
        require(wants(loss_), "the loss '{}' depends on none of the values whose gradients are asked for", node_);
        startsAtOne_ = !upstream;
        add(loss_, upstream ? *upstream : arithmetic_.filled(graph_, loss_.type(), loss_.shape(), 1));
    }

    void visit(std::size_t index) {
        const Node node = data_.nodes[index];  // A copy, since its rule adds nodes.
        if (std::ranges::none_of(node.outputs, [&](int output) { return sums_.contains(output); })) return;
        if (firstUser_[node.outputs.front()] != index) return;  // It recomputes, for an earlier backward pass.
        for (const int tensor : node.used) {
            if (wanted_.contains(tensor) && std::ranges::count(node.outputs, tensor) == 0) owed_.insert(tensor);
        }
        if (owed_.empty()) return;
        require(node.gradient != nullptr, "node '{}' has no gradient, so nothing ahead of it can be trained",
                node.name);

        node_ = node.name;
        data_.rulePrefix = node.name + ".backward.";
        Backward backward{*this};
        const std::size_t firstAdded = data_.nodes.size();
        node.gradient(backward);
        refuseStaleReads(index, firstAdded);
        if (!owed_.empty()) {
            refuse("node '{}': its rule gave no gradient to '{}'", node.name, data_.tensors[*owed_.begin()].name);
        }
    }

    /// A rule that read an operand after a later node had changed it would give a wrong gradient, with no sign of it.
    void refuseStaleReads(std::size_t index, std::size_t firstAdded) const {
        for (const int tensor : data_.nodes[index].used) {
            const auto updater = lastUpdater_.find(tensor);
            if (updater == lastUpdater_.end() || updater->second <= index) continue;
            const auto reads = [&](const Node& added) { return std::ranges::count(added.used, tensor) > 0; };
            require(std::ranges::none_of(std::span{data_.nodes}.subspan(firstAdded), reads),
                    "node '{}': its gradient needs '{}', which node '{}' has changed since", node_,
                    data_.tensors[tensor].name, data_.nodes[updater->second].name);
        }
    }

    Graph graph_;
    GraphData& data_;
    const detail::GradientArithmetic& arithmetic_;
    Value loss_;
    bool startsAtOne_ = false;
    std::set<int> wanted_;
    std::vector<std::size_t> firstUser_;  ///< Of each tensor. An activation's is the node that makes it.
    std::map<int, std::size_t> lastUpdater_;
    std::map<int, Value> sums_;
    std::string node_;    ///< The one being visited.
    std::set<int> owed_;  ///< The operands that its rule has yet to answer for.
};

Value Backward::of(const Value& output) {
    return pass_->of(output);
}

bool Backward::hasGradient(const Value& output) const {
    return pass_->hasGradient(output);
}

bool Backward::isLoss(const Value& output) const {
    return pass_->isLoss(output);
}

bool Backward::wants(const Value& operand) const {
    return pass_->wants(operand);
}

void Backward::add(const Value& operand, const Value& gradient) {
    pass_->add(operand, gradient);
}

std::optional<Value> Backward::takeSum(const Value& operand) {
    return pass_->takeSum(operand);
}

void Backward::skip(const Value& operand) {
    pass_->skip(operand);
}

std::vector<Value> detail::differentiate(const Value& loss, std::span<const Value> by, const GradientOptions& options,
                                         const GradientArithmetic& arithmetic) {
    return BackwardPass{loss, arithmetic}.run(by, options);
}

}  // namespace keel
