/// What the topics of the extension share. Include it after every standard header and nanobind's.
///
/// The extension is private to the package: it takes and gives plain values, and keel/*.py makes them pleasant.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Python/Interpreter.h"

import Keel;

namespace keel::python {

namespace nb = nanobind;
using namespace nb::literals;

void bindModels(nb::module_& module);
void bindText(nb::module_& module);
void bindEncoders(nb::module_& module);
void bindPipelines(nb::module_& module);
void bindNetworks(nb::module_& module);
void bindTrainers(nb::module_& module);
void bindFineTuning(nb::module_& module);

/// From a name such as "fp32".
DType typeNamed(std::string_view name);

/// As findModelFolder, but it raises FileNotFoundError.
std::filesystem::path folderOf(const std::filesystem::path& name);

/// Unlike nanobind's own conversion, these say what is wrong with a value.
std::string textOf(nb::handle text);
std::vector<std::string> textsOf(const nb::list& texts);

/// A call's keyword arguments. None counts as absent.
class Keywords {
public:
    explicit Keywords(const nb::dict& given) { left_.update(given); }

    template <class T>
    std::optional<T> take(const char* name) {
        const nb::object value = left_.attr("pop")(name, nb::none());
        if (value.is_none()) return std::nullopt;
        // nanobind would also read an integer from a text.
        const bool isOfKind = !std::integral<T> || PyIndex_Check(value.ptr()) != 0;
        if (T result{}; isOfKind && nb::try_cast(value, result)) return result;
        refuseValue(name, value, kindOf<T>());
    }
    /// Raises TypeError if any has not been taken. `subject` is for the message: "a pipeline".
    void finish(std::string_view subject) const;

private:
    template <class T>
    static constexpr std::string_view kindOf() {
        if (std::integral<T>) return std::same_as<T, bool> ? "True or False" : "an integer";
        if (std::floating_point<T>) return "a number";
        return std::same_as<T, std::vector<std::string>> ? "a list of str" : "a str";
    }
    [[noreturn]] static void refuseValue(std::string_view name, nb::handle value, std::string_view expected);

    nb::dict left_;
};

/// Which model to load, and where. It takes the keywords that every kind of model has.
struct ModelSource {
    ModelSource(const std::filesystem::path& name, Keywords& keywords);

    /// `device` is "auto", a device or a list of them.
    std::unique_ptr<IExecutionContext> makeContext(std::string_view device) const;

    ModelFiles files;
    int threads;
    GroupOptions group;
    bool joinsLaunched;
};

GroupOptions groupOptionsOf(int threads, std::optional<double> seconds);

// These take the rest. Loading with their result can be interrupted.

ServiceOptions serviceOptionsOf(Keywords& keywords);
TextEncoderOptions textOptionsOf(Keywords& keywords);
ImageClassifierOptions imageOptionsOf(Keywords& keywords);

/// The fields of keel.Footprint.
nb::dict fieldsOf(const Footprint& footprint, const DeviceSpec& target);

/// A Service, a TextEncoder or an ImageClassifier, on a context of its own.
template <class Runner>
struct Loaded {
    template <class Options>
    Loaded(const ModelSource& source, std::string_view device, const Options& options)
        : context(source.makeContext(device)), runner(*context, source.files, options) {}

    std::unique_ptr<IExecutionContext> context;
    Runner runner;
};

/// A class whose constructor loads a model. `Model` is Loaded, or derives from it.
template <class Model, class Options>
auto bindModel(nb::module_& module, const char* name, Options (*optionsOf)(Keywords&)) {
    const auto load = [optionsOf](Held<Model>* self, const std::filesystem::path& model, std::string_view device,
                                  const nb::dict& given) {
        Keywords keywords{given};
        const ModelSource source{model, keywords};
        const Options options = optionsOf(keywords);
        new (self) Held<Model>{withoutGil([&] { return std::make_shared<Model>(source, device, options); })};
    };
    return nb::class_<Held<Model>>(module, name)
        .def("__init__", load, "model"_a, "device"_a, "options"_a)
        .def_prop_ro("device", [](const Held<Model>& self) { return toString(self->context->getDeviceId()); })
        .def_prop_ro("footprint", [](const Held<Model>& self) {
            return fieldsOf(self->runner.footprint(), self->context->getSpec());
        });
}

}  // namespace keel::python
