target_link_libraries(keel-tests PRIVATE dlpack::dlpack nlohmann_json::nlohmann_json simdutf::simdutf)
target_sources(keel-tests PRIVATE
    CharacterMapTests.cpp DLPackTests.cpp Editing.cpp ModelFolderTests.cpp SafeTensorsTests.cpp SafeTensorsWriterTests.cpp
    GenerationConfigTests.cpp TextFileTests.cpp TokenizerErrorTests.cpp TokenizerFolderTests.cpp TokenizerTests.cpp)
