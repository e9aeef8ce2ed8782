keel_sources(keel-core
    SOURCES Format.cpp)
