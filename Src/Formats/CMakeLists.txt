target_link_libraries(keel PRIVATE
    $<BUILD_INTERFACE:dlpack::dlpack> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PCRE2::8BIT utf8proc::utf8proc)

keel_sources(
    MODULES DLPack.ixx Formats.ixx ModelConfig.ixx ModelFolder.ixx SafeTensors.ixx TextFile.ixx Tokenizer.ixx
            Config/Families.ixx
    SOURCES DLPack.cpp ModelConfig.cpp ModelFolder.cpp SafeTensors.cpp SafeTensorsHeader.cpp SafeTensorsWriter.cpp
            SamplingDefaults.cpp TextFile.cpp Tokenizer.cpp
            Config/Decoders.cpp Config/Encoders.cpp Config/Sentences.cpp Config/Settings.cpp Config/TextSettings.cpp
            Support/Advice.cpp Support/File.cpp Support/Json.cpp Support/Text.cpp Support/Utf8.cpp
            Tokenizer/AddedTokens.cpp Tokenizer/BertFiles.cpp Tokenizer/BytePairModel.cpp Tokenizer/ByteSpelling.cpp
            Tokenizer/Decoder.cpp Tokenizer/Metaspace.cpp Tokenizer/NormalForm.cpp Tokenizer/Normalizer.cpp
            Tokenizer/PostProcessor.cpp Tokenizer/PreTokenizer.cpp Tokenizer/Regex.cpp Tokenizer/Unicode.cpp
            Tokenizer/Vocabulary.cpp Tokenizer/WordPieceModel.cpp)
