keel_sources(SOURCES Reader.cpp)
