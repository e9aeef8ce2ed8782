target_link_libraries(keel PRIVATE hwy::hwy Threads::Threads)

keel_sources(
    MODULES Cpu.ixx
    SOURCES Convert.cpp Cpu.cpp Machine.cpp Quantize.cpp RandomFill.cpp)
