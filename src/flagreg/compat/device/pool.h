// A cache of one device's memory, or of pinned memory.
//
// It takes segments from the runtime, and cuts them into blocks. A free block serves only the
// stream that it was allocated on, where later work cannot overtake the work that last used it.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdlib>
#include <list>
#include <set>

#include "streams.h"

namespace flagreg {

using Stats = c10::CachingDeviceAllocator::DeviceStats;

class Pool {
 public:
  struct Block {
    Pool* pool;
    char *address, *segment;
    size_t size;
    c10::StreamId stream;
    bool is_small, is_free;
    std::vector<c10::Stream> users;  // other streams, which must be done with it before its reuse
  };
  static constexpr Index kPinned = -1;

  explicit Pool(Index device) : device_(device) {}

  Block* take(size_t wanted, c10::StreamId stream) {
    std::lock_guard lock(mutex_);
    if (wanted > SIZE_MAX / 2) refuse(wanted);
    size_t size = rounded(wanted, kAlignment);
    collect(false);
    Block* block = cached(size, stream);
    if (!block) block = fresh(size, segment_for(size), stream);
    if (!block) {
      stats_.num_alloc_retries++;
      collect(true);
      if (!(block = cached(size, stream))) release_unused();
    }
    if (!block) block = fresh(size, size, stream);
    if (!block) refuse(wanted);
    block->is_free = false;
    if (size_t rest = block->size - size; rest > (block->is_small ? 0 : kSmall)) {
      Block& after = blocks_[block->address + size] = *block;
      after.address += size, after.size = rest, block->size = size;
      make_free(after);
    }
    stats_.allocation[0].increase(1);
    stats_.allocated_bytes[0].increase(block->size);
    return block;
  }

  // It calls nothing in the runtime, so it cannot fail, and is safe in a forked process.
  static void give_back(void* context) {
    auto* block = static_cast<Block*>(context);
    auto& pool = *block->pool;
    std::lock_guard lock(pool.mutex_);
    pool.stats_.allocation[0].decrease(1);
    pool.stats_.allocated_bytes[0].decrease(block->size);
    if (block->users.empty()) return pool.make_free(*block);
    pool.waiting_.emplace_back().block = block;
  }

  // Notes that a stream uses the block that holds an address. Returns false if none does.
  bool used_on(const void* address, std::optional<c10::Stream> stream) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(static_cast<char*>(const_cast<void*>(address)));
    if (after == blocks_.begin()) return false;
    auto& block = std::prev(after)->second;
    if (block.is_free || address >= block.address + block.size) return false;
    bool is_own = stream && stream->device_index() == device_ && stream->id() == block.stream;
    auto& users = block.users;
    if (stream && !is_own && std::find(users.begin(), users.end(), *stream) == users.end()) {
      users.push_back(*stream);
    }
    return true;
  }

  void empty_cache() {
    std::lock_guard lock(mutex_);
    collect(true);
    release_unused();
  }

  Stats stats() {
    std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_stats(bool peaks) {
    std::lock_guard lock(mutex_);
    for (auto* each : {&stats_.allocation, &stats_.allocated_bytes, &stats_.reserved_bytes}) {
      peaks ? each->front().reset_peak() : each->front().reset_accumulated();
    }
  }

 private:
  // Small blocks have segments of their own, so that none keeps a large segment from being freed.
  static constexpr size_t kAlignment = 512, kSmall = 1 << 20, kPage = 2 << 20, kShared = 20 << 20;
  using Place = std::tuple<c10::StreamId, bool, size_t, char*>;
  struct Waiting {
    Block* block;
    std::list<Event> events;
  };

  static size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
  static size_t segment_for(size_t size) {
    return size <= kSmall ? kPage : size < kShared / 2 ? kShared : rounded(size, kPage);
  }
  static Place place(const Block& of) { return {of.stream, of.is_small, of.size, of.address}; }

  // The smallest free block that is large enough.
  Block* cached(size_t size, c10::StreamId stream) {
    auto found = free_.lower_bound({stream, size <= kSmall, size, nullptr});
    if (found == free_.end()) return nullptr;
    auto& block = blocks_.at(std::get<char*>(*found));
    if (block.stream != stream || block.is_small != (size <= kSmall)) return nullptr;
    free_.erase(found);
    return &block;
  }

  Block* fresh(size_t size, size_t segment, c10::StreamId stream) {
    auto* address = static_cast<char*>(from_runtime(segment));
    if (!address) return nullptr;
    stats_.reserved_bytes[0].increase(segment);
    segments_[address] = segment;
    return &(blocks_[address] = {this, address, address, segment, stream, size <= kSmall});
  }

  void make_free(Block& freed) {
    auto at = blocks_.find(freed.address);
    auto joins = [&](const Block& other) {
      return other.is_free && other.segment == at->second.segment && free_.erase(place(other));
    };
    if (auto after = std::next(at); after != blocks_.end() && joins(after->second)) {
      at->second.size += after->second.size;
      blocks_.erase(after);
    }
    if (at != blocks_.begin() && joins(std::prev(at)->second)) {
      std::prev(at)->second.size += at->second.size;
      at = std::prev(blocks_.erase(at));
    }
    at->second.is_free = true;
    free_.insert(place(at->second));
  }

  // Frees the blocks that other streams are done with.
  void collect(bool wait) {
    for (auto each = waiting_.begin(); each != waiting_.end();) {
      auto& [block, events] = *each;
      for (auto& users = block->users; !users.empty(); users.pop_back()) {
        events.emplace_back(users.back().device_index()).record(users.back());
      }
      events.remove_if(
          [&](const Event& event) { return wait ? event.synchronize(), true : event.query(); });
      if (events.empty()) make_free(*block);
      each = events.empty() ? waiting_.erase(each) : std::next(each);
    }
  }

  void release_unused() {
    bool is_idle = device_ == kPinned;
    for (auto segment = segments_.begin(); segment != segments_.end();) {
      auto [address, size] = *segment++;
      if (auto& block = blocks_.at(address); block.is_free && block.size == size) {
        // CUDA's `Free` waits for the work that may still use the memory, and another's may not.
        if (!std::exchange(is_idle, true)) synchronize_device(device_);
        to_runtime(address);
        stats_.reserved_bytes[0].decrease(size);
        free_.erase(place(block)), blocks_.erase(address), segments_.erase(address);
      }
    }
  }

  // Returns null if there is no memory left.
  void* from_runtime(size_t size) const {
    if (device_ == kPinned && !runtime.has_pinning()) return std::aligned_alloc(kAlignment, size);
    OnDevice on(device_);
    void* address = nullptr;
    const auto& plain = device_ == kPinned ? runtime.MallocHost : runtime.Malloc;
    int status = plain ? plain.status(&address, size) : runtime.HostAlloc.status(&address, size, 0);
    if (status && status != kOutOfMemory) fail(plain ? plain.name : runtime.HostAlloc.name, status);
    if (status) runtime.forget_error();
    return status ? nullptr : address;
  }

  void to_runtime(void* address) const {
    if (device_ == kPinned && !runtime.has_pinning()) return std::free(address);
    OnDevice on(device_);
    (device_ == kPinned ? runtime.FreeHost : runtime.Free)(address);
  }

  [[noreturn]] void refuse(size_t wanted) {
    stats_.num_ooms++;
    auto where = device_ == kPinned ? "pinned memory" : c10::Device(kDevice, device_).str();
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str(where, " is out of memory: it cannot allocate ", wanted,
                             " bytes, with ", stats_.allocated_bytes[0].current, " in use and ",
                             stats_.reserved_bytes[0].current, " reserved"));
  }

  const Index device_;
  std::mutex mutex_;
  std::map<char*, Block> blocks_;  // by address, so that neighbours are adjacent
  std::map<char*, size_t> segments_;
  std::set<Place> free_;
  std::list<Waiting> waiting_;
  Stats stats_;
};

inline Pool& pinned = *new Pool(Pool::kPinned);
inline std::array<Pool*, kMostDevices> pools{};

}  // namespace flagreg
