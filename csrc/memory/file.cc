#include "memory/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "memory/region.h"

namespace rdmap2p {

File::File(int fd, std::string name, bool watched)
    : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)), name_(std::move(name)), watched_(watched) {
  if (fd_.get() < 0) fail("open");
  original_ = status();
}

void File::read(uint64_t offset, uint64_t length, void* into) const {
  for (uint64_t done = 0; done < length;) {
    const ssize_t count = pread(fd(), static_cast<char*>(into) + done, length - done,
                                static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("read");
    if (count == 0) fail_changed();
    done += count;
  }
  check_unchanged();
}

void File::write(uint64_t offset, uint64_t length, const void* from) const {
  for (uint64_t done = 0; done < length;) {
    const ssize_t count = pwrite(fd(), static_cast<const char*>(from) + done, length - done,
                                 static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail("write");
    done += count;
  }
}

void File::check_unchanged() const {
  if (!watched_) return;
  const struct stat now = status();
  if (now.st_size != original_.st_size || now.st_mtim.tv_sec != original_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != original_.st_mtim.tv_nsec) {
    fail_changed();
  }
}

struct stat File::status() const {
  struct stat now {};
  if (fstat(fd(), &now) != 0) fail("read");
  return now;
}

void File::fail(const char* action) const {
  const std::string cause = std::generic_category().message(errno);
  throw StorageError(std::string("cannot ") + action + " " + name_ + ": " + cause);
}

void File::fail_changed() const {
  throw StorageError(name_ + " changed while it was being read; try again when nothing writes it");
}

}  // namespace rdmap2p
