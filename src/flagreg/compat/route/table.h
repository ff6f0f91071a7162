// Remembers a value for each of a bounded number of signatures.
#pragma once

#include <mutex>
#include <unordered_map>

#include "signature.h"

namespace flagreg {

inline int64_t hash(Words key) {
  uint64_t digest = 0;
  for (uint64_t word : key) digest = ((digest << 23 | digest >> 41) ^ word) * 0x9e3779b97f4a7c15;
  return digest;
}

template <class Value>
class Table {
 public:
  std::optional<Value> find(Words key) const {
    auto digest = hash(key);
    std::lock_guard lock(mutex_);
    auto found = rows_.find(digest);
    if (found == rows_.end() || Words(found->second.key) != key) return {};
    return found->second.value;
  }

  // A full table is emptied first. Old values die after the lock is released: they take the GIL.
  void put(Words key, Value value, size_t capacity) {
    Rows old;
    Row row{key.vec(), std::move(value)};
    auto digest = hash(key);
    std::lock_guard lock(mutex_);
    if (rows_.size() >= capacity && !rows_.count(digest)) rows_.swap(old);
    std::swap(rows_[digest], row);
  }

  void clear() {
    Rows old;
    std::lock_guard lock(mutex_);
    rows_.swap(old);
  }

  size_t size() const {
    std::lock_guard lock(mutex_);
    return rows_.size();
  }

 private:
  struct Row {
    std::vector<int64_t> key;
    Value value;
  };
  using Rows = std::unordered_map<uint64_t, Row>;

  mutable std::mutex mutex_;
  Rows rows_;
};

}  // namespace flagreg
