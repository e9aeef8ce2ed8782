// The extension's entry point, its errors, and the reading of arguments.

#include <algorithm>
#include <cstring>
#include <exception>
#include <filesystem>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Keel/Kernel.h"

#include "Python/Bindings.h"

namespace keel::python {
namespace {

nb::handle errors;  // The module keel._errors.

/// A message may quote a file's name, which need not be UTF-8.
void setError(nb::handle type, const char* message, const char* attribute = nullptr, nb::handle value = {}) {
    const nb::object error =
        type(nb::steal(PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(std::strlen(message)), "replace")));
    if (attribute != nullptr) error.attr(attribute) = value;
    PyErr_SetObject(type.ptr(), error.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
    try {
        std::rethrow_exception(thrown);
    } catch (const FatalDeviceError& error) {
        setError(errors.attr("DeviceLostError"), error.what());
    } catch (const RankFailed& error) {
        setError(errors.attr("RankFailedError"), error.what(), "rank",
                 error.rank() >= 0 ? nb::cast(error.rank()) : nb::none());
    } catch (const OutOfMemory& error) {
        setError(errors.attr("OutOfMemoryError"), error.what());
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const BatchError& error) {
        setError(errors.attr("BatchError"), error.what(), "index", nb::cast(error.sample()));
    } catch (const PromptTooLong& error) {
        setError(errors.attr("PromptTooLongError"), error.what());
    } catch (const TextTooLong& error) {
        setError(errors.attr("TextTooLongError"), error.what(), "index", nb::cast(error.index()));
    } catch (const TextError& error) {
        setError(errors.attr("TextError"), error.what(), "index", nb::cast(error.index()));
    } catch (const std::invalid_argument& error) {
        setError(PyExc_ValueError, error.what());
    } catch (const std::length_error& error) {
        setError(PyExc_ValueError, error.what());
    } catch (const std::out_of_range& error) {
        setError(PyExc_IndexError, error.what());
    } catch (const std::exception& error) {
        setError(PyExc_RuntimeError, error.what());
    }
}

}  // namespace

std::filesystem::path folderOf(const std::filesystem::path& name) try {
    return findModelFolder(name.native());
} catch (const std::runtime_error& error) {
    setError(PyExc_FileNotFoundError, error.what());
    throw nb::python_error{};
}

DType typeNamed(std::string_view name) {
    const auto found = std::ranges::find(everyDType, name, [](DType type) { return toString(type); });
    require(found != everyDType.end(), "Keel has no type of element called '{}'", name);
    return *found;
}

std::string textOf(nb::handle text) {
    if (!nb::isinstance<nb::str>(text))
        throw nb::type_error(formatted("expected a str, found {}", nb::inst_name(text).c_str()).c_str());
    Py_ssize_t size = 0;
    const char* const bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (bytes == nullptr) throw nb::python_error{};
    return {bytes, static_cast<std::size_t>(size)};
}

std::vector<std::string> textsOf(const nb::list& texts) {
    std::vector<std::string> all;
    all.reserve(texts.size());
    for (const nb::handle text : texts) all.push_back(textOf(text));
    return all;
}

void Keywords::finish(std::string_view subject) const {
    for (const auto& [name, value] : left_) {
        if (!value.is_none()) throw nb::type_error(formatted("{} has no option '{}'", subject, textOf(name)).c_str());
    }
}

void Keywords::refuseValue(std::string_view name, nb::handle value, std::string_view expected) {
    require(expected != "an integer" || !nb::isinstance<nb::int_>(value), "'{}' is out of range", name);
    throw nb::type_error(formatted("'{}' must be {}, not {}", name, expected, nb::inst_name(value).c_str()).c_str());
}

}  // namespace keel::python

NB_MODULE(_keel, module) {
    using namespace keel::python;
    nb::set_leak_warnings(false);  // Python never frees what its daemon threads hold.
    watchInterpreter();
    errors = nb::module_::import_("keel._errors").release();
    nb::register_exception_translator(translate);

    module.attr("version") = KEEL_VERSION;
    bindModels(module);
    bindText(module);
    bindEncoders(module);
    bindPipelines(module);
    bindNetworks(module);
    bindTrainers(module);
    bindFineTuning(module);
}
