/// The functions that add a node to a graph.
///
/// They take fp32, bf16 or fp16, accumulate in fp32, and run on both devices. They see a tensor as rows of its last
/// axis. A layer called `name` loads its parameters from `name.weight` and `name.bias`, as PyTorch saves them.
export module Keel.Operations;

export import Keel.Graph;

export import :Attention;
export import :Convolution;
export import :DeltaNet;
export import :Experts;
export import :Gather;
export import :Gradients;
export import :Linear;
export import :Loss;
export import :Matmul;
export import :Norm;
export import :Pointwise;
export import :Pool;
export import :Probability;
export import :Rearrange;
export import :Reduce;
export import :Share;
