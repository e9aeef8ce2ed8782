#include "Chat/Jinja/Library.h"

#include <utility>

#include "Chat/Jinja/Error.h"
#include "Formats/Support/File.h"

namespace keel::jinja {
namespace {

class BoundFunction final : public Object {
public:
    BoundFunction(Builtin function, Value subject)
        : Object(depthAround(subject.depth())), function_(function), subject_(std::move(subject)) {}

    std::string_view typeName() const noexcept override { return "function"; }
    bool isCallable() const noexcept override { return true; }
    Value call(const Arguments& arguments) override { return function_(subject_, arguments); }

private:
    Builtin function_;
    Value subject_;
};

}  // namespace

Builtin findFilter(std::string_view name) noexcept {
    for (const auto find : {findTextFilter, findCollectionFilter, findNumberFilter}) {
        if (const Builtin filter = find(name)) return filter;
    }
    return nullptr;
}

Builtin filterCalled(std::string_view name) {
    const Builtin filter = findFilter(name);
    if (filter == nullptr) lacks("the filter " + formats::quote(name));
    return filter;
}

Builtin testCalled(std::string_view name) {
    const Builtin test = findTest(name);
    if (test == nullptr) lacks("the test " + formats::quote(name));
    return test;
}

Value bound(Builtin function, Value subject) {
    return make<BoundFunction>(function, std::move(subject));
}

}  // namespace keel::jinja
