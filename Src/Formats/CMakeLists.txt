target_link_libraries(keel PRIVATE
    $<BUILD_INTERFACE:dlpack::dlpack> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PCRE2::8BIT utf8proc::utf8proc)

keel_sources(
    MODULES DLPack.ixx Formats.ixx ModelConfig.ixx ModelFolder.ixx SafeTensors.ixx TextFile.ixx Tokenizer.ixx
    SOURCES DLPack.cpp ModelConfig.cpp ModelFolder.cpp SafeTensors.cpp SafeTensorsHeader.cpp SafeTensorsWriter.cpp
            SamplingDefaults.cpp TextFile.cpp Tokenizer.cpp
            Support/File.cpp Support/Json.cpp Support/Utf8.cpp
            Tokenizer/AddedTokens.cpp Tokenizer/BytePairModel.cpp Tokenizer/ByteSpelling.cpp Tokenizer/Normalizer.cpp
            Tokenizer/PostProcessor.cpp Tokenizer/PreTokenizer.cpp Tokenizer/Regex.cpp Tokenizer/Vocabulary.cpp)
