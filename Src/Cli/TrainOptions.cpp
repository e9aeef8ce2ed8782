#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "Cli/Options.h"

namespace keel::cli {
namespace {

void addOptimizer(CLI::App& command, TrainingArguments& to) {
    command.add_option("--steps", to.steps, "Train for this many steps, repeating the data as needed")
        ->transform(within<std::int64_t>(1));
    command.add_option("--epochs", to.epochs, "Or until each example has been seen this often [3]")
        ->transform(within(1))
        ->excludes("--steps");
    command.add_option("--learning-rate", to.learningRate, "AdamW's, at its highest [3e-4 with --lora, else 5e-5]")
        ->transform(within(0.0));
    command.add_option("--schedule", to.schedule, "How the rate goes on after its warm-up [linear]")
        ->check(CLI::IsMember({"constant", "linear", "cosine"}));
    command.add_option("--warmup", to.warmup, "The steps over which it rises [a twentieth, or 0 if it is constant]")
        ->transform(within<std::int64_t>(0));
    command.add_option("--weight-decay", to.weightDecay, "AdamW's [0]")->transform(within(0.0));
    command.add_option("--clip", to.clip, "Scale the gradients down to this norm; 0 never does [1]")
        ->transform(within(0.0));
}

/// What decides a run, whether it is started or only planned.
void addTraining(CLI::App& command, Arguments& all) {
    TrainingArguments& to = all.training;
    command.add_option("--file", all.file, "The data: plain text or JSON Lines; - is standard input");
    addOptimizer(command, to);
    command.add_option("--dropout", to.dropout, "Of a LoRA's input, or else of each branch of a block [0]")
        ->transform(within(0.0F, 1.0F));
    command.add_option("--lora", to.lora, "Train an adapter of this rank [every weight]")
        ->transform(within(1))
        ->type_name("RANK");
    command.add_option("--lora-alpha", to.loraAlpha, "The adapter is scaled by this over its rank [twice the rank]")
        ->transform(within(0.0F))
        ->needs("--lora");
    addRepeatable(command, "--lora-layer", to.loraLayers, "Adapt only layers such as q_proj; repeat it for more [all]")
        ->type_name("NAME")
        ->needs("--lora");
    addRepeatable(command, "--label", to.labels, "One of a new classifier's labels; repeat it for each [the data's]");
    command
        .add_option("--accumulate", to.accumulate, "How many passes make a step, on all ranks together [one for each]")
        ->transform(within(1));
    command.add_option("--recompute", to.recompute, "Save memory by running this many blocks twice [as few as fit]")
        ->transform(within(0))
        ->type_name("BLOCKS");
    addChatTemplate(command, all);
    addText(command, "--validate", to.validate, "Also measure the loss on this data")->type_name("FILE");
    command.add_option("--validate-every", to.validateEvery, "Steps between those measures [a tenth of all]")
        ->transform(within<std::int64_t>(1))
        ->needs("--validate");
    command.add_option("--seed", all.seed, "Fixes the data's order, new weights and dropout [0]")
        ->transform(within<std::uint64_t>(0));
}

}  // namespace

void addTrain(CLI::App& command, Arguments& to) {
    addRunning(command, to);
    command.get_option("--adapter")->group("");  // It is refused, with a reason.
    command.get_option("--weights")->description("To compute in; fp8 and int4 need --lora [the folder's]");
    command.get_option("--context")->description("The most tokens in an example [enough for the longest]");
    command.get_option("--sequences")
        ->description("Sizes a pass for this many full examples, or with --chunk limits it to them");
    command.get_option("--chunk")->description("The tokens in one pass [2048 on a GPU, 512 on a CPU]");
    command.add_option("--output", to.training.output, "A new or empty folder for the result")
        ->type_name("FOLDER")
        ->required();
    addTraining(command, to);
    command.get_option("--file")->required();
    addBudget(command, to, "Take the fastest pass and recomputation that fit this size, such as 12GiB");
    command.add_option("--save-every", to.training.saveEvery, "Steps between checkpoints [one each ten minutes]")
        ->transform(within<std::int64_t>(1));
    command.add_flag("--resume", to.training.resume, "Go on from the output's checkpoint, or start if it has none");
}

void addTrainingFootprint(CLI::App& command, Arguments& to) {
    CLI::Option* const train = command.add_flag("--train", to.train, "State the memory of keel train instead");
    train->excludes("--cache", "--cache-tokens", "--snapshots", "--speculate", "--draft", "--image-memory");
    const std::size_t others = command.get_options().size();
    addTraining(command, to);
    const std::vector<CLI::Option*> options = command.get_options();
    for (CLI::Option* const option : std::span{options}.subspan(others)) option->needs(train)->group("TRAINING");
}

}  // namespace keel::cli
