// How the work is shared out. A job is one block of threads. It keeps one tile, and walks through
// the tiles that this one meets.
//
// A global row reads every block, and a global column is read by every row. As one job, either
// would outlast all the others together. So a first launch computes them in parts and saves each
// part's registers, and in the second launch their own job adds those up, in a fixed order.
#pragma once

#include "head.h"

namespace bigbird {

// Takes the last digit, in this base, off a job's number.
DEVICE int take(int& number, int base) {
  int digit = number % base;
  number /= base;
  return digit;
}

// One thread's registers in a part that holds `kFloats` of them.
template <int kFloats>
DEVICE float& saved(const Arguments& a, int part, int i) {
  return *at<float>(a.parts, (Index(part) * kFloats + i) * kThreads + thread());
}

// The parts that a job adds up.
struct Parts {
  int first = 0, count = 0;
};

// A tile of queries, and the key blocks that it reads.
struct RowJob {
  int number, row, within;
  int begin = 0, end = 0;  // Slots of the list if it is `listed`, and otherwise blocks.
  bool listed = false;
  Parts parts;

  DEVICE explicit RowJob(const Arguments& a) {
    int rest = job(), tiles = tiles_in_block(a), num_parts = ceil_div(num_columns(a), a.part_size);
    if (a.parts_only) {
      begin = take(rest, num_parts) * a.part_size;
      end = smaller(begin + a.part_size, num_columns(a));
      within = take(rest, tiles);
      int slot = take(rest, a.num_global);
      number = rest;
      row = Head(a, number).distinct_global_row(slot);
      return;
    }
    within = take(rest, tiles);
    // Under causality the last rows are the longest, so they start first.
    row = num_rows(a) - 1 - take(rest, num_rows(a));
    number = rest;
    if (int slot = Head(a, number).global_slot(row); slot >= 0) {
      parts = {((number * a.num_global + slot) * tiles + within) * num_parts, num_parts};
    } else {
      listed = a.columns.data != nullptr;
      end = listed ? a.slots : num_columns(a);
    }
  }

  DEVICE int length() const { return end - begin; }

  DEVICE int column(const Arguments& a, int i) const {
    if (!listed) return begin + i;
    return read<int>(a.columns, (Index(number) * num_rows(a) + row) * a.slots + i);
  }
};

// A tile of keys, and the rows that read it. The list's cells are sorted by column and cut into
// runs of `part_size`. A run that lies within one column is a part.
struct ColumnJob {
  int number, column, within;
  int begin = 0, cells = 0;  // Its cells, without those of its parts.
  int before_parts = 0;      // How many of them come before the parts.
  int global_rows = 0;
  Parts parts;

  DEVICE explicit ColumnJob(const Arguments& a) {
    int rest = job(), tiles = tiles_in_block(a), num_parts = num_cells(a) / a.part_size;
    if (a.parts_only) {
      begin = take(rest, num_parts) * a.part_size;
      within = take(rest, tiles);
      number = rest;
      cells = a.part_size;
      column = cell(a, a.cell_columns, begin);
      if (column != cell(a, a.cell_columns, begin + cells - 1)) column = -1;
      return;
    }
    within = take(rest, tiles);
    column = take(rest, num_columns(a));
    number = rest;
    cells = num_rows(a);
    if (!a.columns.data) return;
    Index place = Index(number) * (num_columns(a) + 1) + column;
    begin = read<int>(a.first_cells, place);
    int end = read<int>(a.first_cells, place + 1), first_part = ceil_div(begin, a.part_size);
    if (int count = end / a.part_size - first_part; count > 0) {
      parts = {(number * tiles + within) * num_parts + first_part, count};
    }
    before_parts = first_part * a.part_size - begin;
    cells = end - begin - parts.count * a.part_size;
    global_rows = a.num_global;
  }

  DEVICE static int num_cells(const Arguments& a) { return num_rows(a) * a.slots; }

  DEVICE int cell(const Arguments& a, const Array& array, int i) const {
    return read<int>(array, Index(number) * num_cells(a) + i);
  }

  DEVICE int length() const { return cells + global_rows; }

  DEVICE int row(const Head& head, int i) const {
    const Arguments& a = head.a;
    if (!a.columns.data) return i;
    if (i < cells) {
      return cell(a, a.cell_rows, begin + i + (i < before_parts ? 0 : parts.count * a.part_size));
    }
    return head.distinct_global_row(i - cells);
  }
};

// The tiles that `find(i, within)` gives for `length` blocks, without the empty ones. Each lane
// looks up one of the next 32, so an empty slot costs no step and a full one waits for no load.
template <class Find>
class Walk {
 public:
  DEVICE Walk(const Arguments& a, int length, Find find)
      : find_(find), tiles_(tiles_in_block(a)), steps_(length * tiles_) {}

  // An empty tile at the end.
  DEVICE Tile next() {
    while (!waiting_) {
      if (base_ + 32 >= steps_) return {};
      base_ += 32;
      int step = base_ + lane();
      mine_ = step < steps_ ? find_(step / tiles_, step % tiles_) : Tile{};
      waiting_ = ballot(mine_.real != 0);
    }
    owner_ = lowest_bit(waiting_);
    waiting_ &= waiting_ - 1;
    Bits low = from_lane(Word(mine_.real), owner_);
    Bits high = from_lane(Word(mine_.real >> 32), owner_);
    int index = from_lane(mine_.index, owner_), first = from_lane(mine_.first, owner_);
    return {index, first, low | high << 32};
  }

  // The place in the walk of the tile that `next` gave last, empty ones included.
  DEVICE int step() const { return base_ + owner_; }

 private:
  Find find_;
  int tiles_, steps_, base_ = -32, owner_ = 0;
  Word waiting_ = 0;
  Tile mine_;
};

// Copies each tile of a walk into one of two stages while the other is worked on. Once it is
// constructed, and again after `run`, all copies have arrived and all threads have met.
template <class Find, class Fetch>
class Pipeline {
 public:
  // `fetch(tile, stage)` starts the copies.
  DEVICE Pipeline(const Arguments& a, int length, Find find, Fetch fetch)
      : walk_(a, length, find), fetch_(fetch) {
    prefetch(0);
    wait();
  }

  // Calls `work(tile, stage, step)` for each tile.
  template <class Work>
  DEVICE void run(Work work) {
    for (int stage = 0; next_.real; stage ^= 1) {
      Tile tile = next_;
      int step = walk_.step();
      prefetch(stage ^ 1);
      work(tile, stage, step);
      wait();
    }
  }

 private:
  DEVICE void prefetch(int stage) {
    next_ = walk_.next();
    if (next_.real) fetch_(next_, stage);
  }

  DEVICE static void wait() {
    finish_copies();
    barrier();
  }

  Walk<Find> walk_;
  Fetch fetch_;
  Tile next_;
};

// The i-th tile of shared memory. launch.py says how many each kernel is given.
DEVICE Address shared_tile(int i) { return shared_memory() + i * kTileBytes; }

// A stage holds two tiles, and the stages come first.
DEVICE Address staged(int stage, int i) { return shared_tile(2 * stage + i); }

// The keys and values that a tile of queries reads, as the two tiles of a stage.
DEVICE auto keys_and_values(const Head& head, const RowJob& job, const Tile& queries) {
  auto find = [&head, &job, &queries](int i, int within) {
    Tile keys = head.keys(job.column(head.a, i), within);
    return head.connects(queries, keys) ? keys : Tile{};
  };
  auto fetch = [&head](const Tile& keys, int stage) {
    head.like_k(head.a.k).fetch(staged(stage, 0), keys);
    head.like_k(head.a.v).fetch(staged(stage, 1), keys);
  };
  return Pipeline(head.a, job.length(), find, fetch);
}

}  // namespace bigbird
