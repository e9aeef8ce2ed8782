#pragma once

#include <Keel/Kernel.h>

#include <vector>

/// Counts each uint8 sample's values into int32 [bins], where a value's bin is value % bins.
class Histogram final : public keel::BatchOperator {
public:
    enum class Kernel : bool { Simple, Tuned };

    explicit Histogram(int bins, Kernel kernel = Kernel::Tuned);

    std::vector<keel::OutputDescription> setup(const keel::Workspace& workspace) const override;
    void run(const keel::Workspace& workspace) override;

private:
    int bins_;
    [[maybe_unused]] Kernel kernel_;
};

void simpleHistogram(const keel::Workspace& workspace, int bins);
void tunedHistogram(const keel::Workspace& workspace, int bins);
