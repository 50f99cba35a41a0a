// bcast BYTES REPEATS PATIENCE: times MPI_Bcast from rank 0 and checks what arrived.
// Prints a line a repeat: for each rank, the seconds from rank 0's call until that rank returned.
// Stops repeating once a broadcast has taken PATIENCE seconds.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// All hosts of a lab share this clock.
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

// MPI_Barrier spins, which would take the cores from ranks that are still receiving.
static void sleeping_barrier(void) {
  MPI_Request request;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; !done; usleep(2000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

static uint64_t expected(size_t index, int repeat) {
  return (index + 1) * 0x9e3779b97f4a7c15ULL + (uint64_t)repeat;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const size_t bytes = strtoull(argv[1], NULL, 10);
  const size_t words = bytes / sizeof(uint64_t);
  const int repeats = atoi(argv[2]);
  const double patience = atof(argv[3]);

  uint64_t* data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  double* ends = calloc((size_t)size, sizeof(double));
  if (data == MAP_FAILED || ends == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  madvise(data, bytes, MADV_HUGEPAGE);  // as NumPy does for the other contestants

  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (size_t i = 0; i < words; ++i) data[i] = rank == 0 ? expected(i, repeat) : 0;
    sleeping_barrier();
    double start = now() + 0.1;
    MPI_Bcast(&start, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    const double wait = start - now();
    if (wait > 0) usleep((useconds_t)(wait * 1e6));

    start = now();
    MPI_Bcast(data, (int)words, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    const double end = now();
    sleeping_barrier();

    for (size_t i = 0; i < words; ++i) {
      if (data[i] == expected(i, repeat)) continue;
      fprintf(stderr, "rank %d has wrong bytes\n", rank);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Bcast(&start, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    MPI_Allgather(&end, 1, MPI_DOUBLE, ends, 1, MPI_DOUBLE, MPI_COMM_WORLD);
    for (int i = 0; i < size; ++i) {
      if (rank == 0) printf("%.6f%c", ends[i] - start, i + 1 < size ? ' ' : '\n');
      if (ends[i] - start > patience) repeat = repeats;
    }
  }
  free(ends);
  MPI_Finalize();
  return 0;
}
