keel_sources(SOURCES NetworkStage.cpp Plugin.cpp)
target_link_libraries(keel PRIVATE ${CMAKE_DL_LIBS})
