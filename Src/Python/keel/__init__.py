"""Neural networks on a GPU or the CPU, with their memory stated before it is allocated.

model = keel.LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("What is the capital of France?"))
"""

from . import _keel
from ._arrays import Batch, Tensor
from ._encoders import Entity, ImageClassifier, TextEncoder, TokenVectors
from ._errors import (
    BatchError,
    DeviceLostError,
    OutOfMemoryError,
    PromptTooLongError,
    RankFailedError,
    TextError,
    TextTooLongError,
)
from ._fine_tuning import FineTuner, FineTuningOptions, FineTuningPlan, FineTuningStep, plan_fine_tuning
from ._keel import Edge
from ._language import ChatOptions, GenerateOptions, LanguageModel
from ._masks import TokenMask
from ._models import Device, Footprint, devices, footprint, longest_context, quantize
from ._networks import Graph, Network, Value
from ._pipelines import Pipeline, PipelineGraph
from ._ranks import Rank, RankMemory, fewest_ranks, follow, launched_rank, rank_footprints
from ._replies import LogProb, Reply, ReplyPart, ReplyStream, ToolCall
from ._tokenizer import PlacedToken, Tokenizer
from ._training import StepResult, Trainer, TrainingFootprint, TrainingGraph, TrainingOptions, training_footprint

__version__: str = _keel.version

__all__ = [
    "Batch",
    "BatchError",
    "ChatOptions",
    "Device",
    "DeviceLostError",
    "Edge",
    "Entity",
    "FineTuner",
    "FineTuningOptions",
    "FineTuningPlan",
    "FineTuningStep",
    "Footprint",
    "GenerateOptions",
    "Graph",
    "ImageClassifier",
    "LanguageModel",
    "LogProb",
    "Network",
    "OutOfMemoryError",
    "Pipeline",
    "PipelineGraph",
    "PlacedToken",
    "PromptTooLongError",
    "Rank",
    "RankFailedError",
    "RankMemory",
    "Reply",
    "ReplyPart",
    "ReplyStream",
    "StepResult",
    "Tensor",
    "TextEncoder",
    "TextError",
    "TextTooLongError",
    "TokenMask",
    "TokenVectors",
    "Tokenizer",
    "ToolCall",
    "Trainer",
    "TrainingFootprint",
    "TrainingGraph",
    "TrainingOptions",
    "Value",
    "devices",
    "fewest_ranks",
    "follow",
    "footprint",
    "launched_rank",
    "longest_context",
    "plan_fine_tuning",
    "quantize",
    "rank_footprints",
    "training_footprint",
]
