target_link_libraries(keel-tests PRIVATE dlpack::dlpack nlohmann_json::nlohmann_json)
target_sources(keel-tests PRIVATE
    DLPackTests.cpp Editing.cpp ModelFolderTests.cpp SafeTensorsTests.cpp SafeTensorsWriterTests.cpp
    GenerationConfigTests.cpp TextFileTests.cpp TokenizerErrorTests.cpp TokenizerFolderTests.cpp TokenizerTests.cpp)
