keel_sources(SOURCES Rearrange.cpp)
