keel_sources(keel-training
    INTERFACES FineTuner.ixx Keel.FineTuning.ixx ModelTrainer.ixx TrainingData.ixx
    PARTITIONS ExampleReaders.ixx ExampleStore.ixx ModelLoss.ixx Processes.ixx RunPlan.ixx TrainingLog.ixx TunedModel.ixx
    MODULE_UNITS
        ClassifierReader.cpp DataFile.cpp DecoderReader.cpp FineTuner.cpp ModelLoss.cpp ModelPlanning.cpp ModelTrainer.cpp
        RunPlan.cpp RunSettings.cpp TrainingData.cpp TrainingLog.cpp TunedModel.cpp
    SOURCES ExampleOrder.cpp LossChart.cpp OutputFolder.cpp StreamingEncoder.cpp)
target_link_libraries(keel-training PRIVATE hwy::hwy $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
