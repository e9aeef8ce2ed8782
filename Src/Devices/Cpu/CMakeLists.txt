find_package(hwy 1.4 REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
target_link_libraries(keel PRIVATE hwy::hwy Threads::Threads)

keel_sources(
    MODULES Cpu.ixx
    SOURCES Convert.cpp Cpu.cpp Machine.cpp Quantize.cpp RandomFill.cpp)
