// Shared memory that refuses whatever a GPU would get right only by luck.
#pragma once

#include <cstring>
#include <vector>

#include "device.h"

namespace bigbird {

// Two threads race if they touch the same word between the same two barriers, and one writes. That
// does not depend on the order in which they happen to run here.
class SharedMemory {
 public:
  // A GPU keeps the first addresses for itself.
  static constexpr Address kStart = 1024;

  void reset(size_t bytes) {
    words_.assign(bytes / 4, {});
    phase_ = 0;
  }

  void pass_barrier() { ++phase_; }

  void read(void* to, Address from, int bytes, int thread) {
    Cell* cells = find(from, bytes);
    for (int i = 0; i < bytes / 4; ++i) {
      Cell& cell = cells[i];
      expect(cell.write.phase >= 0, "read of shared memory that nothing has written");
      expect(!is_another(cell.write, thread), "race: read after a write, with no barrier between");
      cell.read = {phase_, is_another(cell.read, thread) ? kSeveral : thread};
      std::memcpy(static_cast<char*>(to) + 4 * i, &cell.value, 4);
    }
  }

  void write(Address to, const void* from, int bytes, int thread) {
    Cell* cells = find(to, bytes);
    for (int i = 0; i < bytes / 4; ++i) {
      Cell& cell = cells[i];
      expect(!is_another(cell.read, thread), "race: write after a read, with no barrier between");
      expect(!is_another(cell.write, thread), "race: two writes, with no barrier between");
      cell.write = {phase_, thread};
      std::memcpy(&cell.value, static_cast<const char*>(from) + 4 * i, 4);
    }
  }

  // A copy may land at any time until its thread waits, so it counts as a write at both ends.
  void start_copy(Address to, const void* from, int thread) {
    write(to, from, 16, thread);
    for (int i = 0; i < 4; ++i) words_[(to - kStart) / 4 + i].in_flight = true;
  }

  void finish_copy(Address to, int thread) {
    for (int i = 0; i < 4; ++i) {
      Cell& cell = words_[(to - kStart) / 4 + i];
      cell.in_flight = false;
      cell.write = {phase_, thread};
    }
  }

  // Stands for the thread in an access that a whole warp makes.
  static constexpr int kSeveral = -1;

 private:
  struct Access {
    int phase = -1, thread = 0;
  };

  struct Cell {
    Word value = 0;
    bool in_flight = false;
    Access read, write;
  };

  bool is_another(Access access, int thread) const {
    return access.phase == phase_ && access.thread != thread;
  }

  Cell* find(Address address, int bytes) {
    expect(address % bytes == 0, "misaligned shared address");
    expect(address >= kStart && address - kStart + bytes <= 4 * words_.size(),
           "shared address out of bounds");
    Cell* cells = &words_[(address - kStart) / 4];
    for (int i = 0; i < bytes / 4; ++i) expect(!cells[i].in_flight, "a copy is still in flight");
    return cells;
  }

  std::vector<Cell> words_;
  int phase_ = 0;
};

}  // namespace bigbird
