keel_sources(SOURCES Folder.cpp Formatted.cpp)
