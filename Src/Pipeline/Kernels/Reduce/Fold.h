#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "Pipeline/Kernels/Batch/RoundedProduct.h"
#include "Pipeline/Kernels/Normalize/Statistics.h"
#include "Pipeline/Kernels/Reduce/Reduce.h"

namespace keel::kernels {

/// A job that folds each group's members into `parts` partial results, or into the final one if that is 1. Members are
/// dealt out to the parts in turn, and items are in the order of memory, so that neighbours read neighbours
/// (coalesced).
struct Fold {
    static constexpr int itemsPerThread = 1;

    const void* from;
    void* to;
    DType fromType;
    DType workingType;  ///< fp64, int64 or uint64, which partial results have.
    DType resultType;
    BatchReduction reduction;
    bool squares;
    GroupTable table;
    std::int64_t parts;
    std::int64_t items;
    std::int64_t count;  ///< What a mean divides by.

    KEEL_HOST_DEVICE bool hasGroupsInnermost() const { return table.width() > 1; }

    KEEL_HOST_DEVICE void operator()(std::int64_t item) const {
        if (workingType == DType::F64) return fold<double>(item, -HUGE_VAL, HUGE_VAL);
        if (workingType == DType::I64) return fold<std::int64_t>(item, INT64_MIN, INT64_MAX);
        fold<std::uint64_t>(item, 0, UINT64_MAX);
    }

private:
    template <class V>
    KEEL_HOST_DEVICE void fold(std::int64_t item, V least, V most) const {
        const std::int64_t group = hasGroupsInnermost() ? item % table.groups : item / parts;
        const std::int64_t part = hasGroupsInnermost() ? item / table.groups : item % parts;
        const std::int64_t first = table.kept.offsetOf(group);
        V running = reduction == BatchReduction::Min ? most : reduction == BatchReduction::Max ? least : 0;
        withElementOf(fromType, [&]<class T>(T) {
            if constexpr (std::is_floating_point_v<V> || std::is_integral_v<T>) {
                for (std::int64_t member = part; member < table.members; member += parts) {
                    const T element = static_cast<const T*>(from)[first + table.reduced.offsetOf(member)];
                    running = combine(running, convertElement<V>(element));
                }
            }
        });
        if (parts > 1) {
            static_cast<V*>(to)[item] = running;
        } else {
            finish(group, running);
        }
    }

    template <class V>
    KEEL_HOST_DEVICE V combine(V running, V value) const {
        if (reduction == BatchReduction::Min) return value < running ? value : running;
        if (reduction == BatchReduction::Max) return value > running ? value : running;
        if constexpr (std::is_integral_v<V>) {
            return static_cast<V>(static_cast<std::uint64_t>(running) + static_cast<std::uint64_t>(value));
        } else {
            return running + (squares ? roundedProduct(value, value) : value);
        }
    }

    template <class V>
    KEEL_HOST_DEVICE void finish(std::int64_t group, V result) const {
        if constexpr (std::is_floating_point_v<V>) {
            if (reduction >= BatchReduction::Mean) result /= static_cast<double>(count);
            if (reduction == BatchReduction::RootMeanSquare) result = sqrt(result);
            if (!isFloatingOrDouble(resultType)) result = trunc(result);
        } else if (reduction == BatchReduction::Sum) {
            return withElementOf(resultType, [&]<class T>(T) {
                if constexpr (std::is_integral_v<T>) static_cast<T*>(to)[group] = static_cast<T>(result);
            });
        }
        storeAs(resultType, to, group, result);
    }

    KEEL_HOST_DEVICE static bool isFloatingOrDouble(DType type) {
        return withElementOf(type, []<class T>(T) { return !std::is_integral_v<T>; });
    }
};

}  // namespace keel::kernels
