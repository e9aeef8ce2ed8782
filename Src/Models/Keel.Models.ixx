/// Whole models, from their Hugging Face folders.
export module Keel.Models;

export import Keel.Formats;
export import Keel.Operations;

export import :Classification;
export import :DraftModel;
export import :Entity;
export import :Generator;
export import :ImageEncoder;
export import :ModelConfig;
export import :ModelFamily;
export import :SaveQuantized;
export import :Settings;
export import :Support;
export import :TextEncoder;
