module;

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "Operations/Arrays.h"

export module Keel.Test.GradientTrial;

export import Keel.Test.Trial;

export namespace keel::test {

/// The exact values of a case's variables and weights, by name.
struct Point {
    /// A row for each of all but its last axis.
    reference::Matrix operator[](const std::string& name) const;
    const reference::Array& array(const std::string& name) const { return arrays.at(name); }

    std::map<std::string, reference::Array> arrays;
};

/// A result in float64. Only the order of its elements counts, and not its shape.
using Forward = std::function<reference::Matrix(const Point&)>;

using SizeOfTerms = std::function<double(const std::vector<double>& gradient)>;

/// A trial on a training graph. Each result is given a random gradient, and the gradients of all the variables and
/// parameters are checked against central differences of the forward references: at every element of a small one, and
/// otherwise at some elements and along some random directions.
class GradientTrial : public Trial {
public:
    GradientTrial(IExecutionContext& context, DType type, PolicyByName policy = {});

    /// An input whose gradient is checked. Its values are rounded to the type.
    Value variable(const std::string& name, const TensorShape& shape, double deviation = 1, double mean = 0);
    Value variable(const std::string& name, const reference::Array& values);
    /// Stores a random weight, for an operation to declare. Its gradient is checked if it becomes part of a parameter.
    void weight(const std::string& name, const TensorShape& shape, double deviation = 0.3, double mean = 0);
    void seedDropout(std::int64_t seed);
    const Point& point() const { return point_; }

    /// Checks the result too. Returns the gradient that it is given. The reference is called later, so it must capture
    /// by value.
    reference::Matrix differentiate(const Value& result, Forward forward, Rounded rounded = Rounded::Once);
    /// The same for a case's only result, which is one number whose gradient is one.
    void differentiateLoss(const Value& loss, Forward forward, Rounded rounded = Rounded::Once);

    /// Takes the place of differences, for one variable or weight.
    void expectGradient(const std::string& name, reference::Matrix exact);
    /// How the gradient of one of them is rounded on its way. By default it is Repeatedly.
    void expectRounded(const std::string& name, Rounded rounded);
    /// For a weight whose gradient is a sum that cancels. Its errors are then judged beside the size of the terms,
    /// which `sizeOfTerms` finds from the gradient of this variable.
    void expectCancelling(const std::string& name, const std::string& variable, SizeOfTerms sizeOfTerms);
    /// Multiplies the gradients' tolerance, for a case that rounds or cancels more. Say why where it is called.
    void loosen(double factor) { slack_ = factor; }

    /// Adds the backward pass, and then does as Trial::run.
    void run(const GradientOptions& options = {});

private:
    struct Result {
        Value value;
        Forward forward;
        reference::Matrix upstream;
    };

    struct Cancelling {
        std::string variable;
        SizeOfTerms sizeOfTerms;
        double size = 0;
    };

    Value addLoss();
    /// The loss's slope as one variable or weight moves in this direction.
    double slopeAlong(const std::string& name, const std::vector<double>& direction);
    void check(const std::string& name, const std::vector<double>& found, DType type);
    void checkParts(const TrainableWeight& parameter, const std::vector<double>& found);

    Point point_;
    std::map<std::string, Value> variables_;
    std::vector<Result> results_;
    std::optional<Value> loss_;
    std::map<std::string, reference::Matrix> exact_;
    std::map<std::string, Rounded> rounded_;
    std::map<std::string, Cancelling> cancelling_;
    double slack_ = 1;
};

struct GradientCase {
    std::string name;
    std::function<void(GradientTrial&)> build;
    bool takesFp32 = true;
    PolicyByName policy;
};

/// As runCases and runSmallCases.
void runGradientCases(IExecutionContext& context, const std::vector<GradientCase>& cases);
void runSmallGradientCases(const std::vector<GradientCase>& cases, const std::vector<std::string>& names);

}  // namespace keel::test
