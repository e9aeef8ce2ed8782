keel_sources(MODULES Pipeline.ixx SOURCES RunBatch.cpp)
