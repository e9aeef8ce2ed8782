// What a process can learn of the job that mpirun or srun started.
module;

#include <sched.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "Common/Require.h"
#include "Ranks/Roster.h"

module Keel.Ranks;

import Keel.Compute;
import :Member;

namespace keel {
namespace {

struct Variables {
    const char* index;
    const char* count;
};

// mpirun comes first, since it may have started its own daemons with srun. A batch script has SLURM_PROCID and
// SLURM_NTASKS too, but only the tasks of srun have a step.
constexpr std::array launchers{Variables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                               Variables{"PMI_RANK", "PMI_SIZE"}, Variables{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

/// -1 if it is none.
int numberIn(const char* text) {
    int number = -1;
    const char* const end = text + std::strlen(text);
    return std::from_chars(text, end, number).ptr == end ? number : -1;
}

struct Place {
    std::array<char, 256> machine{};
    cpu_set_t cores{};
};

}  // namespace

std::optional<Rank> launchedRank() {
    for (const Variables& names : launchers) {
        const char* const index = std::getenv(names.index);
        const char* const count = std::getenv(names.count);
        if (index == nullptr || count == nullptr) continue;
        const Rank rank{numberIn(index), numberIn(count)};
        require(rank.index >= 0 && rank.index < rank.count, "{}={} and {}={} are no rank of a job", names.index, index,
                names.count, count);
        return rank.isAlone() ? std::nullopt : std::optional{rank};
    }
    return std::nullopt;
}

Neighbours meetNeighbours(Member& member) {
    Place own;
    gethostname(own.machine.data(), own.machine.size() - 1);
    sched_getaffinity(0, sizeof own.cores, &own.cores);
    std::vector<Place> places = member.gather(own);

    Neighbours neighbours;
    for (int rank = 0; rank < member.rank().count; ++rank) {
        Place& place = places[rank];
        place.machine.back() = '\0';
        member.roster()->setMachine(rank, place.machine.data());
        if (place.machine != own.machine) continue;
        if (rank < member.rank().index) ++neighbours.index;
        CPU_AND(&place.cores, &place.cores, &own.cores);
        if (rank == member.rank().index || CPU_COUNT(&place.cores) > 0) ++neighbours.sharingCores;
    }
    return neighbours;
}

}  // namespace keel
