find_package(nlohmann_json 3.11 REQUIRED)
target_link_libraries(keel-tests PRIVATE nlohmann_json::nlohmann_json)
target_sources(keel-tests PRIVATE
    Editing.cpp ModelConfigTests.cpp ModelFolderTests.cpp SafeTensorsTests.cpp TextFileTests.cpp TokenizerTests.cpp)
