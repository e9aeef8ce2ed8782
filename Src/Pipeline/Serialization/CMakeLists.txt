keel_sources(SOURCES Checkpoint.cpp)
