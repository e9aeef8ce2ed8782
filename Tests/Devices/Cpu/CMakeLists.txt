target_sources(keel-tests PRIVATE
    ConvertTests.cpp CpuContextTests.cpp MachineTests.cpp RandomFillTests.cpp ThreadPoolTests.cpp)
target_link_libraries(keel-tests PRIVATE hwy::hwy)
