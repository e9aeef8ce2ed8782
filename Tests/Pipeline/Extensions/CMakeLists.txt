target_sources(keel-tests PRIVATE NetworkStageTests.cpp)

if(KEEL_BUILD_PROGRAMS)
    add_library(future-plugin MODULE FuturePlugin.cpp)
    target_include_directories(future-plugin PRIVATE ${PROJECT_SOURCE_DIR}/Src)
    target_sources(keel-tests PRIVATE PluginTests.cpp)
    add_dependencies(keel-tests future-plugin histogram-plugin)
endif()
