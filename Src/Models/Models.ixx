/// Whole models, from their Hugging Face folders.
export module Keel.Models;

export import Keel.Formats;
export import Keel.Graph;

export import :Classification;
export import :Generator;
export import :ImageEncoder;
export import :TextEncoder;
