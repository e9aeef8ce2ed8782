#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// The variables of a template, a macro's call, a block, or one turn of a loop. Names are views of the template's text.
class Scope {
public:
    explicit Scope(const Scope* outer = nullptr) noexcept : outer_(outer) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    const Value* find(std::string_view name) const {
        for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
            Budget::spend(scope->variables_.size() / 8 + (scope == this ? 0 : 1));
            for (const auto& [known, value] : scope->variables_) {
                if (known == name) return &value;
            }
        }
        return nullptr;
    }

    void set(std::string_view name, Value value) {
        Budget::spend(variables_.size() / 8);
        for (auto& [known, old] : variables_) {
            if (known != name) continue;
            old = std::move(value);
            return;
        }
        if (variables_.empty()) variables_.reserve(4);
        variables_.emplace_back(name, std::move(value));
    }

    /// For a macro, which must not keep alive the scope that holds it.
    std::weak_ptr<const Scope* const> handle() const {
        if (!handle_) handle_ = make<const Scope*>(this);
        return handle_;
    }

private:
    const Scope* outer_;
    Vector<std::pair<std::string_view, Value>> variables_;
    mutable std::shared_ptr<const Scope* const> handle_;
};

}  // namespace keel::jinja
