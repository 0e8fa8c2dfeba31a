/* Preloaded, so that MPICH takes the stand-in's device pointers when MPICH_GPU_SUPPORT_ENABLED=1, and says so.
   Otherwise they fault, as in any other MPI. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdlib.h>

#include "addresses.h"

#define FROM(library, name) ((__typeof__(&name))dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), #name))
#define REAL(name) FROM("libmpi.so.12", P##name)

void hip_on_cpu_note_send(const void* address, size_t size);

static int is_aware(void) {
    const char* enabled = getenv("MPICH_GPU_SUPPORT_ENABLED");
    return enabled && atoi(enabled);
}

int MPIX_GPU_query_support(int type, int* supported) { return *supported = type == MPIX_GPU_SUPPORT_HIP && is_aware(), MPI_SUCCESS; }

static void* reachable(const void* buffer) { return is_aware() ? ALIAS(buffer) : (void*)buffer; }

static void* sent(const void* buffer, MPI_Count count, MPI_Datatype type) {
    int size;
    if (IS_DEVICE(buffer) && REAL(MPI_Type_size)(type, &size) == MPI_SUCCESS)
        FROM("libamdhip64.so", hip_on_cpu_note_send)(buffer, count * size);
    return reachable(buffer);
}

#define POINT_TO_POINT(suffix, Count) \
    int MPI_Isend##suffix(const void* buffer, Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request* request) { \
        return REAL(MPI_Isend##suffix)(sent(buffer, count, type), count, type, peer, tag, comm, request); \
    } \
    int MPI_Irecv##suffix(void* buffer, Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request* request) { \
        return REAL(MPI_Irecv##suffix)(reachable(buffer), count, type, peer, tag, comm, request); \
    }
POINT_TO_POINT(, int)
POINT_TO_POINT(_c, MPI_Count)

int MPI_Ialltoallv(const void* from, const int from_counts[], const int from_offsets[], MPI_Datatype from_type, void* to,
                   const int to_counts[], const int to_offsets[], MPI_Datatype to_type, MPI_Comm comm, MPI_Request* request) {
    return REAL(MPI_Ialltoallv)(reachable(from), from_counts, from_offsets, from_type, reachable(to), to_counts, to_offsets,
                                to_type, comm, request);
}
