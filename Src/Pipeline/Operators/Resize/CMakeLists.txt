keel_sources(SOURCES Resize.cpp)
