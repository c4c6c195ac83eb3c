// What all jobs share, and the memory that they take from it.
#ifndef SERVER_RESOURCES_H_
#define SERVER_RESOURCES_H_

#include "server/budget.h"
#include "server/pool.h"
#include "server/vault.h"
#include "storage/disk.h"

namespace offloadd {

// Thread-safe. Outlives all jobs.
struct Resources {
  Resources(int64_t memory_limit, std::function<Headroom()> headroom, int threads,
            std::string nvme_folder)
      : budget(memory_limit, std::move(headroom)),
        pool(threads),
        disk(std::move(nvme_folder), [this](auto function) { pool.Post(std::move(function)); }) {}

  Budget budget;
  Vault vault;
  Pool pool;
  Disk disk;
};

// Creates a region and touches its pages on all threads.
StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool);

// A region that a restarted daemon gets back, by its id.
struct KeptRegion : Region {
  static StatusOr<KeptRegion> Create(const char* name, int64_t bytes, Resources& resources);
  static StatusOr<KeptRegion> Recover(int64_t id, Resources& resources);

  int64_t id() const { return Vault::IdOf(ticket); }

  Vault::Ticket ticket;
};

}  // namespace offloadd

#endif  // SERVER_RESOURCES_H_
