target_link_libraries(keel-tests PRIVATE dlpack::dlpack nlohmann_json::nlohmann_json)
target_sources(keel-tests PRIVATE
    DLPackTests.cpp Editing.cpp ModelConfigTests.cpp ModelFolderTests.cpp SafeTensorsTests.cpp
    SafeTensorsWriterTests.cpp TextFileTests.cpp TokenizerErrorTests.cpp TokenizerTests.cpp)
