#include "Pipeline/Operators/Arithmetic/Expression.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "Common/Format.h"
#include "Pipeline/Kernels/Arithmetic/Functions.h"
#include "Pipeline/Limits.h"

namespace keel::pipeline {
namespace {

using enum kernels::Function;
using enum NamedFunction::Kind;

constexpr std::string_view argument = "expression_desc";

constexpr NamedFunction functions[] = {
    {"plus", 1, Numeric, Take},     {"minus", 1, Numeric, Negate},
    {"abs", 1, Numeric, Abs},       {"fabs", 1, Real, Abs},
    {"floor", 1, Real, Floor},      {"ceil", 1, Real, Ceil},
    {"sqrt", 1, Real, Sqrt},        {"rsqrt", 1, Real, Rsqrt},
    {"cbrt", 1, Real, Cbrt},        {"exp", 1, Real, Exp},
    {"log", 1, Real, Log},          {"log2", 1, Real, Log2},
    {"log10", 1, Real, Log10},      {"sin", 1, Real, Sin},
    {"cos", 1, Real, Cos},          {"tan", 1, Real, Tan},
    {"asin", 1, Real, Asin},        {"acos", 1, Real, Acos},
    {"atan", 1, Real, Atan},        {"sinh", 1, Real, Sinh},
    {"cosh", 1, Real, Cosh},        {"tanh", 1, Real, Tanh},
    {"asinh", 1, Real, Asinh},      {"acosh", 1, Real, Acosh},
    {"atanh", 1, Real, Atanh},      {"add", 2, Numeric, Add},
    {"sub", 2, Numeric, Subtract},  {"mul", 2, Numeric, Multiply},
    {"div", 2, Numeric, Divide},    {"fdiv", 2, Real, Divide},
    {"mod", 2, Numeric, Remainder}, {"min", 2, Numeric, Min},
    {"max", 2, Numeric, Max},       {"pow", 2, Numeric, Power},
    {"fpow", 2, Real, Power},       {"atan2", 2, Real, Atan2},
    {"eq", 2, Comparison, Equal},   {"neq", 2, Comparison, NotEqual},
    {"lt", 2, Comparison, Less},    {"leq", 2, Comparison, LessOrEqual},
    {"gt", 2, Comparison, Greater}, {"geq", 2, Comparison, GreaterOrEqual},
    {"bitand", 2, Bitwise, BitAnd}, {"bitor", 2, Bitwise, BitOr},
    {"bitxor", 2, Bitwise, BitXor}, {"clamp", 3, Numeric, AtLeast},
};

std::optional<DType> typeNamed(std::string_view name) {
    if (name == "float16") return DType::F16;
    if (name == "float32") return DType::F32;
    if (name == "float64") return DType::F64;
    const auto* const found = std::ranges::find(everyDType, name, [](DType type) { return toString(type); });
    return found != everyDType.end() ? std::optional{*found} : std::nullopt;
}

class Parser {
public:
    explicit Parser(const OperatorSetup& setup) : setup_(setup), text_(setup.text(argument)), rest_(text_) {
        limits::expressionBytes.check(text_.size());
    }

    Expression expression() {
        const std::string_view name = word();
        const auto* const function = std::ranges::find(functions, name, &NamedFunction::name);
        if (function == std::end(functions)) refuse(formatted("there is no function '{}'", name));
        if (!take('(')) expected("'('");
        Expression parsed{*function};
        while (!take(')')) parsed.operands.push_back(operand());
        skipSpaces();
        if (!rest_.empty()) expected("the end");
        if (parsed.operands.size() != function->arity) {
            refuse(formatted("the number of operands is {}; expected {}", parsed.operands.size(), function->arity));
        }
        return parsed;
    }

private:
    Expression::Operand operand() {
        if (take('&')) {
            const std::size_t input = number();
            checkIndex(input, setup_.spec().inputs.size(), "the inputs");
            return {input};
        }
        if (!take('$')) expected("an input such as &0, a constant such as $0:int32, or ')'");
        const std::size_t index = number();
        if (!take(':')) expected("':'");
        const std::string_view name = word();
        const std::optional<DType> type = typeNamed(name);
        if (!type) refuse(formatted("there is no type '{}'", name));
        return {std::nullopt, *type, constant(index, *type)};
    }

    /// Rounded or wrapped to its type.
    kernels::ChainConstant constant(std::size_t index, DType type) const {
        return kernels::withElementOf(type, [&]<class T>(T) -> kernels::ChainConstant {
            if constexpr (kernels::isReal<T>) {
                return {kernels::convertElement<double>(kernels::convertElement<T>(realAt(index)))};
            } else {
                const auto value = static_cast<T>(integerAt(index));
                return {static_cast<double>(value), static_cast<std::int64_t>(value)};
            }
        });
    }

    float realAt(std::size_t index) const {
        const std::vector<float> reals = setup_.reals("real_constants");
        checkIndex(index, reals.size(), "real_constants");
        return reals[index];
    }

    std::int64_t integerAt(std::size_t index) const {
        const std::vector<std::int64_t> integers = setup_.integers("integer_constants");
        checkIndex(index, integers.size(), "integer_constants");
        return integers[index];
    }

    void checkIndex(std::size_t index, std::size_t count, std::string_view what) const {
        if (index >= count) refuse(formatted("index {} is past {}, of which there are {}", index, what, count));
    }

    void skipSpaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

    bool take(char mark) {
        skipSpaces();
        if (!rest_.starts_with(mark)) return false;
        rest_.remove_prefix(1);
        return true;
    }

    std::string_view word() {
        skipSpaces();
        const std::string_view taken = rest_.substr(0, rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789"));
        if (taken.empty()) expected("a name");
        rest_.remove_prefix(taken.size());
        return taken;
    }

    std::size_t number() {
        std::size_t value = 0;
        const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
        if (error != std::errc{}) expected("an index");
        rest_.remove_prefix(end - rest_.data());
        return value;
    }

    [[noreturn]] void expected(std::string_view what) const {
        refuse(formatted("expected {} at character {}", what, text_.size() - rest_.size()));
    }

    [[noreturn]] void refuse(const std::string& problem) const {
        OperatorSetup::refuse(argument, formatted("is '{}': {}", text_, problem));
    }

    const OperatorSetup& setup_;
    std::string text_;
    std::string_view rest_;
};

}  // namespace

Expression parseExpression(const OperatorSetup& setup) {
    return Parser{setup}.expression();
}

}  // namespace keel::pipeline
