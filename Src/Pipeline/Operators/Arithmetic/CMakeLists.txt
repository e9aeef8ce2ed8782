keel_sources(SOURCES Arithmetic.cpp)
