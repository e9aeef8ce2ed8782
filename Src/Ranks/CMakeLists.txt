keel_sources(keel-core
    INTERFACES Collectives.ixx Communicator.ixx Groups.ixx Keel.Ranks.ixx
    PARTITIONS Member.ixx
    MODULE_UNITS
        Collectives.cpp ForEachRank.cpp Groups.cpp Launcher.cpp Member.cpp Mpi/MpiRank.cpp Roster.cpp ThreadRanks.cpp
    SOURCES Mpi/Comm.cpp Mpi/Courier.cpp Mpi/Heartbeat.cpp Mpi/Library.cpp Mpi/Session.cpp Sum.cpp)
# MPI and NCCL are loaded at first use, so the build needs neither.
target_link_libraries(keel-core PRIVATE ${CMAKE_DL_LIBS})

if(KEEL_HAS_CUDA)
    keel_sources(keel-core
        MODULE_UNITS Nccl/NcclRank.cpp
        SOURCES Nccl/NcclComm.cpp Nccl/SideStream.cpp Nccl/Watchdog.cpp)
    set_property(SOURCE Nccl/NcclComm.cpp TARGET_DIRECTORY keel-core
        PROPERTY COMPILE_OPTIONS -DKEEL_NCCL_FOLDER="${CUDAToolkit_LIBRARY_DIR}")
endif()
