/// The user's own MPI library, which is Open MPI or one with MPICH's ABI. Keel is built with neither's header.
///
/// For the few functions here, they differ only in their handles, which are pointers in one and ints in the other, and
/// in the layout of a status. An int is passed in the low half of a pointer's register or slot, so one set of
/// declarations serves both.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "Devices/Cuda/ToolkitLibrary.h"

namespace keel::mpi {

static_assert(std::endian::native == std::endian::little && sizeof(void*) == 8);

/// One that MPI is to write must be zero beforehand.
using Handle = std::uintptr_t;
/// Only MPI looks inside.
using Status = std::array<std::uint64_t, 4>;

inline constexpr int threadMultiple = 3;

/// It is loaded at first use, and stays loaded. Failures are std::runtime_error.
class Library {
public:
    Library();

    void* find(const char* function) const;
    /// The value of an application's MPI_Comm.
    Handle handleAt(const void* address) const noexcept;

    Handle world = 0;
    Handle self = 0;
    Handle byte = 0;
    Handle errorsReturn = 0;

private:
    void* loaded_;
    std::size_t handleBytes_ = sizeof(Handle);
};

const Library& library();
/// Whether the application has brought one.
bool isLoaded();

/// Throws std::runtime_error unless the status is success.
void check(int status);

using CopyAttribute = int (*)(Handle comm, int key, void* state, void* value, void* copy, int* isCopied);
using DeleteAttribute = int (*)(Handle comm, int key, void* value, void* state);

// These are never defined. KEEL_MPI takes their types.
int MPI_Error_string(int status, char* text, int* length);
int MPI_Initialized(int* answer);
int MPI_Finalized(int* answer);
int MPI_Init_thread(int* argc, char*** argv, int wanted, int* provided);
int MPI_Query_thread(int* provided);
int MPI_Finalize();
int MPI_Comm_create_keyval(CopyAttribute onCopy, DeleteAttribute onDelete, int* key, void* state);
int MPI_Comm_set_attr(Handle comm, int key, void* value);
int MPI_Comm_set_errhandler(Handle comm, Handle handler);
int MPI_Comm_idup(Handle comm, Handle* duplicate, Handle* request);
int MPI_Comm_free(Handle* comm);
int MPI_Comm_rank(Handle comm, int* rank);
int MPI_Comm_size(Handle comm, int* size);
int MPI_Test(Handle* request, int* isDone, Status* status);
int MPI_Iprobe(int from, int tag, Handle comm, int* hasCome, Status* status);
int MPI_Get_count(const Status* status, Handle type, int* count);
int MPI_Isend(const void* data, int count, Handle type, int to, int tag, Handle comm, Handle* request);
int MPI_Irecv(void* data, int count, Handle type, int from, int tag, Handle comm, Handle* request);
int MPI_Ibcast(void* data, int count, Handle type, int root, Handle comm, Handle* request);
int MPI_Iallgather(const void* from, int count, Handle type, void* to, int toCount, Handle toType, Handle comm,
                   Handle* request);
int MPI_Ialltoall(const void* from, int count, Handle type, void* to, int toCount, Handle toType, Handle comm,
                  Handle* request);

}  // namespace keel::mpi

#define KEEL_MPI(function) KEEL_FROM(library, function)
