#include "memory/cuda_checksum.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "memory/crc32c.h"
#include "memory/crc32c_math.h"
#include "memory/crc32c_ptx.h"
#include "memory/cuda_driver.h"
#include "memory/cuda_memory.h"
#include "memory/cuda_streams.h"
#include "memory/pool.h"

namespace rdmap2p::cuda {
namespace {

constexpr uint32_t kLanes = 32;
constexpr uint32_t kWord = 4;
constexpr uint32_t kJobsPerBlock = 4;
constexpr uint32_t kJobSize = 8 << 10;  // A block of a few MiB then spreads over a whole GPU.
constexpr uint32_t kJobsPerLaunch = 8192;
constexpr size_t kLaunchesAtOnce = 16;
constexpr size_t kSampleSize = 2 * kJobSize + 1000;

// The kernel's view of these two is in crc32c_ptx.h.
struct Job {
  uint64_t address;
  uint32_t length;
  uint32_t result;
};

struct Constants {
  Constants() {
    for (uint32_t i = 0; i < kLanes; ++i) factors[i] = crc::zeros(uint64_t{kLanes - i} * kWord);
    std::minstd_rand random;
    for (uint8_t& byte : sample) byte = random();
  }
  crc::Multiplier past_row{crc::zeros(uint64_t{kLanes} * kWord)};
  std::array<uint32_t, kLanes> factors{};
  std::array<uint8_t, kSampleSize> sample{};  // For the self-check.
};

/// Jobs in host memory that the GPU reads and answers in place, which saves two copies a launch.
struct Batch {
  explicit Batch(int ordinal) : device(ordinal) {
    void* memory = nullptr;
    driver().cuMemHostAlloc(&memory, kJobsPerLaunch * sizeof(Job), abi::kHostAllocMapped);
    jobs = static_cast<Job*>(memory);
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() {
    release_in(device, [this](const Driver& api) { api.cuMemFreeHost(jobs); });
  }

  int device;
  Job* jobs;
  Streams streams;
};

uint32_t job_length(uint64_t address, uint64_t left) {
  if (address % kWord != 0) return std::min<uint64_t>(left, kWord - address % kWord);
  return left < kWord ? left : std::min<uint64_t>(left - left % kWord, kJobSize);
}

uint32_t append(uint32_t checksum, const Job& job) {
  static constexpr crc::Multiplier kPastJob(crc::zeros(kJobSize));
  const uint32_t moved = job.length == kJobSize ? kPastJob(~checksum)
                                                : crc::multiply(~checksum, crc::zeros(job.length));
  return ~(moved ^ job.result);
}

class Kernel {
 public:
  explicit Kernel(int device)
      : device_(device),
        batches_(kLaunchesAtOnce, [device] { return std::make_unique<Batch>(device); }) {
    const Context context(device);
    try {
      check_against_cpu(*load());
    } catch (const StorageError& error) {
      fallback_ = error.what();
    }
  }

  const std::optional<std::string>& fallback() const { return fallback_; }

  std::vector<uint32_t> run(const std::vector<Range>& ranges) {
    const Context context(device_);
    const Pool<Batch>::Loan batch = batches_.borrow();
    std::vector<uint32_t> results(ranges.size());
    std::vector<size_t> owners;
    const auto flush = [&] {
      launch(*batch, owners.size());
      for (size_t i = 0; i < owners.size(); ++i) {
        results[owners[i]] = append(results[owners[i]], batch->jobs[i]);
      }
      owners.clear();
    };
    for (size_t i = 0; i < ranges.size(); ++i) {
      const uint64_t end = ranges[i].offset + ranges[i].length;
      for (uint64_t address = ranges[i].offset; address < end;) {
        const uint32_t length = job_length(address, end - address);
        batch->jobs[owners.size()] = {address, length, 0};
        owners.push_back(i);
        address += length;
        if (owners.size() == kJobsPerLaunch) flush();
      }
    }
    if (!owners.empty()) flush();
    return results;
  }

 private:
  std::unique_ptr<Constants> load() {
    const Driver& api = driver();
    abi::Handle module = nullptr;
    api.cuModuleLoadData(&module, kChecksumPtx);
    api.cuModuleGetFunction(&function_, module, "crc32c");

    auto constants = std::make_unique<Constants>();
    memory_ = std::make_unique<DeviceMemory>(device_, sizeof(Constants), false);
    const Pool<Batch>::Loan pinned = batches_.borrow();
    static_assert(sizeof(Constants) <= kJobsPerLaunch * sizeof(Job));
    std::memcpy(static_cast<void*>(pinned->jobs), constants.get(), sizeof(Constants));
    api.cuMemcpyHtoDAsync_v2(memory_->address(), pinned->jobs, sizeof(Constants),
                             pinned->streams.on(device_));
    pinned->streams.wait();
    return constants;
  }

  void check_against_cpu(const Constants& constants) {
    const uint64_t sample = memory_->address() + offsetof(Constants, sample);
    std::vector<Range> ranges;
    std::vector<uint32_t> expected;
    for (const Range& part : {Range{0, kSampleSize}, Range{1, 301}, Range{2, 1}, Range{3, 8}}) {
      ranges.push_back({sample + part.offset, part.length});
      expected.push_back(crc32c(&constants.sample[part.offset], part.length));
    }
    if (run(ranges) != expected) throw StorageError("the checksum kernel failed its self-check");
  }

  void launch(Batch& batch, uint32_t count) {
    uint64_t jobs = 0;
    driver().cuMemHostGetDevicePointer_v2(&jobs, batch.jobs, 0);
    uint64_t tables = memory_->address();
    std::array<void*, 3> arguments{&jobs, &tables, &count};
    driver().cuLaunchKernel(function_, (count + kJobsPerBlock - 1) / kJobsPerBlock, 1, 1,
                            kJobsPerBlock * kLanes, 1, 1, 0, batch.streams.on(device_),
                            arguments.data(), nullptr);
    batch.streams.wait();
  }

  int device_;
  abi::Handle function_ = nullptr;
  std::unique_ptr<DeviceMemory> memory_;
  Pool<Batch> batches_;
  std::optional<std::string> fallback_;
};

}  // namespace

std::optional<std::string> checksum_fallback(int device) {
  return for_device<Kernel>(device).fallback();
}

std::vector<uint32_t> checksums(int device, const std::vector<Range>& ranges) {
  return for_device<Kernel>(device).run(ranges);
}

}  // namespace rdmap2p::cuda
