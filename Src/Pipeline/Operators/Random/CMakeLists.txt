keel_sources(SOURCES Random.cpp)
