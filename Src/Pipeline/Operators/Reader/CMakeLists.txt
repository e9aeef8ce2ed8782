keel_sources(SOURCES FileList.cpp Reader.cpp ReadingOrder.cpp)
