/// These run on every rank of a group, and return what went wrong, since Catch2's checks are for one thread.
module;

#include <cstdint>
#include <string>

export module Keel.Test.Collectives;

export import Keel.Test;

export namespace keel::test {

struct CollectiveCase {
    DType type = DType::F32;
    std::int64_t width = 1;  ///< Of an operand, which has a row for each rank.
    Placement placement = Placement::Packed;
    bool replay = true;
};

/// Compares each kind of collective with float64, on several runs of one network.
std::string faultsOfCollectives(IExecutionContext& context, const CollectiveCase& shape);
/// Exchanges and announces messages of many sizes.
std::string faultsOfMessages(IExecutionContext& context);

/// A graph of one all-reduce, from "x" to "y".
Plan planOfSum(const DeviceSpec& target, std::int64_t width = 8);

}  // namespace keel::test
