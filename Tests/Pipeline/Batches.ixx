/// Batches on the host, for tests of pipelines.
module;

#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

export module Keel.Test.Batches;

export import Keel.Test;

export namespace keel::test {

/// A batch that owns its bytes, with the samples back to back.
struct HostBatch {
    DType type = DType::F32;
    TensorListShape shape;
    std::string layout;
    std::vector<std::byte> bytes;

    /// Converts the values of all samples to the type.
    static HostBatch of(DType type, const TensorListShape& shape, const std::vector<double>& values,
                        std::string layout = {});
    /// Each sample is a string's bytes, as a file reader gives them.
    static HostBatch ofFiles(const std::vector<std::string>& contents);
    /// Each sample is a NumPy file.
    static HostBatch read(const std::vector<std::filesystem::path>& files, std::string layout = {});
    static HostBatch copyOf(const PipelineOutputs& outputs, std::size_t output);

    TensorListView view() const;
    std::vector<double> values() const;
    std::vector<double> values(std::size_t sample) const;

    bool operator==(const HostBatch&) const = default;
};

/// Waits for the next batch, and brings all of its outputs to the host.
std::vector<HostBatch> fetch(Pipeline& pipeline);

/// Runs one operator on one batch on this device, or skips the test if the device is absent. A mixed operator says
/// so in its arguments.
std::vector<HostBatch> runOperator(DeviceId device, const std::string& type, const std::vector<HostBatch>& inputs,
                                   OperatorArguments arguments = {},
                                   const std::map<std::string, HostBatch>& perSample = {}, std::size_t outputs = 1);

}  // namespace keel::test
