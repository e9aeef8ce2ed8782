keel_sources(SOURCES Decoder.cpp)
