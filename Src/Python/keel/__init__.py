"""Neural networks on a GPU or the CPU, with their memory stated before it is allocated.

model = keel.LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("What is the capital of France?"))
"""

from . import _keel
from ._arrays import Batch, Tensor
from ._encoders import ImageClassifier, TextEncoder
from ._errors import BatchError, DeviceLostError, OutOfMemoryError, PromptTooLongError, TextError, TextTooLongError
from ._keel import Edge
from ._language import ChatOptions, GenerateOptions, LanguageModel
from ._masks import TokenMask
from ._models import Device, Footprint, devices, footprint, longest_context
from ._pipelines import Pipeline, PipelineGraph
from ._replies import LogProb, Reply, ReplyPart, ReplyStream, ToolCall
from ._tokenizer import Tokenizer

__version__: str = _keel.version

__all__ = [
    "Batch",
    "BatchError",
    "ChatOptions",
    "Device",
    "DeviceLostError",
    "Edge",
    "Footprint",
    "GenerateOptions",
    "ImageClassifier",
    "LanguageModel",
    "LogProb",
    "OutOfMemoryError",
    "Pipeline",
    "PipelineGraph",
    "PromptTooLongError",
    "Reply",
    "ReplyPart",
    "ReplyStream",
    "Tensor",
    "TextEncoder",
    "TextError",
    "TextTooLongError",
    "TokenMask",
    "Tokenizer",
    "ToolCall",
    "devices",
    "footprint",
    "longest_context",
]
