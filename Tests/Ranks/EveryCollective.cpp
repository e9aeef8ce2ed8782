module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

module Keel.Test.Collectives;

import Keel.Test;

namespace keel::test {
namespace {

using Values = std::vector<double>;

/// More than the side stream has events for.
constexpr int pendingAtOnce = 18;

Values operandOf(int rank, int run, DType type, std::size_t elements) {
    Values values(elements);
    for (std::size_t i = 0; i < elements; ++i) values[i] = std::sin(static_cast<double>(i % 9973 * (rank + 2) + run));
    return decode(type, encode(type, values));
}

Graph graphOfAll(const DeviceSpec& target, const CollectiveCase& shape) {
    Graph graph{target};
    const Value x = graph.input("x", shape.type, {target.rank.count, shape.width});
    const Value twice = add(x, x, "twice");
    const PendingCollective whole = PendingCollective::allReduce(twice, "pending");
    const PendingCollective part = PendingCollective::reduceScatter(add(x, x, "again"), "pendingPart");
    graph.output("sum", allReduce(x, "sum"));
    graph.output("part", reduceScatter(x, "part"));
    graph.output("gathered", allGather(add(x, x, "inPlace"), "gathered"));
    graph.output("last", broadcastFrom(target.rank.count - 1, x, "last"));
    graph.output("pendingSum", whole.finish());
    graph.output("pendingPart", part.finish());

    const Value ids = graph.input("ids", DType::I64, {3});
    graph.output("allIds", allGather(ids, "allIds"));
    graph.output("none", allReduce(graph.input("empty", shape.type, {0, 4}), "none"));

    const Value one = graph.input("one", DType::F32, {1});
    std::vector<PendingCollective> many;
    for (int i = 0; i < pendingAtOnce; ++i) many.push_back(PendingCollective::allReduce(one, "many"));
    Value total = one;
    for (const PendingCollective& each : many) total = add(total, each.finish(), "total");
    graph.output("total", total);
    return graph;
}

std::vector<std::byte> messageOf(int rank, std::size_t size) {
    std::vector<std::byte> message(size);
    for (std::size_t i = 0; i < size; ++i) message[i] = static_cast<std::byte>(i % 251 + rank);
    return message;
}

}  // namespace

std::string faultsOfCollectives(IExecutionContext& context, const CollectiveCase& shape) {
    const auto [rank, ranks] = context.getSpec().rank;
    const auto width = static_cast<std::size_t>(shape.width);
    const Plan plan{graphOfAll(context.getSpec(), shape), shape.placement};
    Network network{context, plan, {}, {.replay = shape.replay}};
    communicatorOf(context).exchange({});  // On a shared GPU, loading a kernel would wait for a spinning collective.
    const MemoryUse before = context.getMemoryUse();

    std::string faults;
    const auto expect = [&](bool holds, const std::string& what) {
        if (!holds) faults += "rank " + std::to_string(rank) + ": " + what + '\n';
    };
    expect(before.deviceBytes == plan.footprint().total(), "the footprint");

    // A sum of up to 2 * ranks is rounded once on a CPU. NCCL may round it at each rank.
    const double unit = shape.type == DType::F32 ? 0x1p-24 * ranks : shape.type == DType::F16 ? 0x1p-11 : 0x1p-8;
    const bool roundsOnce = context.getDeviceId().type == DeviceType::Cpu;
    const auto compare = [&](const std::string& name, const Values& expected, std::size_t first, double scale) {
        const Values found = download(context, network.view(name));
        std::size_t wrong = 0;
        for (std::size_t i = 0; i < found.size(); ++i) {
            const double wanted = scale * expected[first + i];
            const double largest =
                roundsOnce && shape.type != DType::F32 ? std::abs(wanted) + 1e-3 : scale * ranks * ranks;
            if (!(std::abs(found[i] - wanted) <= unit * largest)) ++wrong;
        }
        expect(!found.empty() && wrong == 0, name);
    };

    for (int run = 0; run < 2; ++run) {
        Values sum(ranks * width);
        Values gatheredTwice;
        Values last;
        std::vector<std::int64_t> ids;
        for (int each = 0; each < ranks; ++each) {
            last = operandOf(each, run, shape.type, sum.size());
            std::ranges::transform(sum, last, sum.begin(), std::plus{});
            for (const double value : last) gatheredTwice.push_back(2 * value);
            ids.insert(ids.end(), {each, -run, INT64_MAX - each});
            if (each == rank) network.write("x", encode(shape.type, last));
        }
        network.write("ids", std::span{ids}.subspan(3 * static_cast<std::size_t>(rank), 3));
        network.write("one", std::vector{1.0F + static_cast<float>(run)});
        network.run();

        compare("sum", sum, 0, 1);
        compare("pendingSum", sum, 0, 2);
        compare("part", sum, rank * width, 1);
        compare("pendingPart", sum, rank * width, 2);
        expect(download(context, network.view("gathered")) == gatheredTwice, "gathered");
        expect(download(context, network.view("last")) == last, "last");
        expect(network.read<std::int64_t>("allIds") == ids, "allIds");
        expect(network.read<float>("total")[0] == static_cast<float>((1 + run) * (1 + pendingAtOnce * ranks)), "total");

        const auto bits = communicatorOf(context).exchange(network.read<std::byte>("sum"));
        expect(std::ranges::count(bits, bits.front()) == ranks, "the same bits");
    }
    expect(context.getMemoryUse().allocations == before.allocations, "no allocation");
    return faults;
}

std::string faultsOfMessages(IExecutionContext& context) {
    Communicator& communicator = communicatorOf(context);
    const auto [rank, ranks] = communicator.rank();
    std::string faults;
    for (const std::size_t size : {0, 1, 5000, 2'200'000}) {
        const auto all = communicator.exchange(messageOf(rank, size * (rank % 2) + size / 2 * (rank / 2)));
        for (int each = 0; each < ranks; ++each) {
            if (all.at(each) != messageOf(each, size * (each % 2) + size / 2 * (each / 2))) faults += "an exchange\n";
        }
    }
    for (const std::size_t size : {3, 0, 300'000, 4088, 4089}) {
        if (rank == 0) {
            communicator.announce(messageOf(0, size));
        } else if (communicator.awaitAnnouncement() != messageOf(0, size)) {
            faults += "an announcement\n";
        }
    }
    communicator.agree("nothing much", "the same");
    return faults;
}

Plan planOfSum(const DeviceSpec& target, std::int64_t width) {
    Graph graph{target};
    graph.output("y", allReduce(graph.input("x", DType::F32, {width}), "sum"));
    return Plan{graph};
}

}  // namespace keel::test
