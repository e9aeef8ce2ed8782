#pragma once

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

/// The expression throws this type of error, whose message holds these words.
#define CHECK_REFUSED(expression, Error, words) \
    CHECK_THROWS_MATCHES(expression, Error, Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(words)))
