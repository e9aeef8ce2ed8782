keel_sources(keel-core
    INTERFACES
        DLPack.ixx GenerationConfig.ixx Keel.Formats.ixx ModelFiles.ixx ModelFolder.ixx SafeTensors.ixx TextFile.ixx
        Tokenizer.ixx
    MODULE_UNITS
        DLPack.cpp GenerationConfig.cpp ModelFiles.cpp ModelFolder.cpp SafeTensors.cpp SafeTensorsWriter.cpp
        TextFile.cpp Tokenizer.cpp
    SOURCES
        ImageProcessor.cpp
        JsonValue.cpp SafeTensorsHeader.cpp SentenceConfig.cpp TextSettings.cpp Support/Advice.cpp Support/File.cpp
        Support/JsonFile.cpp Support/OpenFolder.cpp Support/Text.cpp Support/Utf8.cpp
        Support/Environment.cpp Support/MessageArena.cpp Tokenizer/AddedTokens.cpp Tokenizer/BytePairModel.cpp
        Tokenizer/CharacterMap.cpp Tokenizer/PrefixTree.cpp Tokenizer/Tokens.cpp Tokenizer/Traced.cpp
        Tokenizer/UnigramModel.cpp
        Tokenizer/ByteSpelling.cpp Tokenizer/Decoder.cpp Tokenizer/Metaspace.cpp Tokenizer/NormalForm.cpp
        Tokenizer/Normalizer.cpp Tokenizer/PostProcessor.cpp Tokenizer/PreTokenizer.cpp Tokenizer/Quotes.cpp
        Tokenizer/Regex.cpp Tokenizer/TokenizerParts.cpp Tokenizer/Unicode.cpp Tokenizer/Vocabulary.cpp Tokenizer/WordPieceModel.cpp
        TokenizerFolder/ConfiguredTokens.cpp TokenizerFolder/MistralPattern.cpp TokenizerFolder/SentencePieceFile.cpp
        TokenizerFolder/SentencePieceRules.cpp TokenizerFolder/TokenizerClass.cpp TokenizerFolder/TokenizerFolder.cpp
        TokenizerFolder/VocabularyFiles.cpp)
keel_sources(keel-core
    PARTITIONS Quantized/Keel.Quantized.ixx Quantized/StoredMatrix.ixx
    MODULE_UNITS Quantized/QuantizedWeights.cpp Quantized/StoredMatrix.cpp
    SOURCES Quantized/CompressedTensors.cpp Quantized/Nibbles.cpp Quantized/Scheme.cpp Shards.cpp Support/SharedReads.cpp
        CompanionFiles.cpp Support/PendingFolder.cpp)
keel_install_headers(keel-core DLPackTypes.h JsonValue.h SentenceConfig.h)
target_link_libraries(keel-core PRIVATE $<BUILD_INTERFACE:dlpack::dlpack> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
    PCRE2::8BIT simdutf::simdutf utf8proc::utf8proc)

keel_messages(keel-core TokenizerFolder/SentencePiece)
# As a system folder, it is spared our warnings.
set_property(SOURCE TokenizerFolder/SentencePieceFile.cpp TARGET_DIRECTORY keel-core
    PROPERTY COMPILE_OPTIONS -isystem ${CMAKE_CURRENT_BINARY_DIR})
