// An MPI application lends Keel its communicator, and adds up a vector over its ranks. Start it with mpiexec.

#include <mpi.h>

#include <exception>
#include <iostream>
#include <vector>

import Keel;

namespace {

void sumOverRanks(MPI_Comm comm) {
    const auto context = keel::makeContext(keel::DeviceId::cpu(), 1);
    keel::joinMpi(*context, &comm);

    keel::forEachRank(*context, [](keel::IExecutionContext& own) {
        const keel::Rank rank = own.getSpec().rank;
        keel::Graph graph{own.getSpec()};
        graph.output("sum", keel::allReduce(graph.input("x", keel::DType::F32, {2}), "sum"));

        keel::Network network{own, keel::Plan{graph}};
        network.write("x", std::vector{1.0F, static_cast<float>(rank.index)});
        network.run();
        const std::vector<float> sum = network.read<float>("sum");
        if (rank.isFirst()) std::cout << sum[0] << " ranks, whose numbers add up to " << sum[1] << '\n';
    });
}

}  // namespace

int main(int argc, char** argv) try {
    int provided = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    sumOverRanks(MPI_COMM_WORLD);
    MPI_Finalize();
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
