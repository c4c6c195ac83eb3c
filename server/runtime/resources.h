// What all jobs share, and the memory that they take from it.
#ifndef SERVER_RUNTIME_RESOURCES_H_
#define SERVER_RUNTIME_RESOURCES_H_

#include <list>

#include "base/numa.h"
#include "proto/checks.h"
#include "server/runtime/budget.h"
#include "server/runtime/descriptor_store.h"
#include "server/runtime/pool.h"
#include "server/runtime/process_limits.h"
#include "storage/state/disk.h"

namespace offloadd {

// Those of the whole machine, or of one NUMA node. A node has threads and disk queues of its own,
// and memory follows the threads, which touch it first. Thread-safe. Outlives all jobs.
struct Resources {
  // With fewer than two `nodes` there is only the whole.
  Resources(int64_t memory_limit, std::function<Headroom()> headroom, int threads,
            const std::string& nvme_folder, const std::vector<NumaNode>& nodes = {});
  Resources(Resources& whole, int threads, const NumaNode& node);

  // Where a shard belongs: on its trainer's node if the daemon has CPUs there, or else on all.
  Resources& For(const wire::Open& open);

  // Refuses if a new shard or extent would take descriptors that running jobs may need.
  Status CheckDescriptors() const;

 private:
  std::optional<Budget> own_budget_;
  std::optional<DescriptorStore> own_descriptor_store_;

 public:
  Budget& budget;
  DescriptorStore& descriptor_store;
  Pool pool;
  Disk disk;
  const std::optional<int> node;

 private:
  std::list<Resources> parts_;  // Last, since they borrow the rest.
};

// Creates a region and touches its pages on all threads.
StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool);

// The same, by way of Budget::Touch.
StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Resources& resources);

// A region that a restarted daemon gets back, by its id.
struct KeptRegion : Region {
  static StatusOr<KeptRegion> Create(const char* name, int64_t bytes, Resources& resources);
  static StatusOr<KeptRegion> Recover(int64_t id, Resources& resources);

  int64_t id() const { return DescriptorStore::IdOf(ticket); }

  DescriptorStore::Ticket ticket;
};

}  // namespace offloadd

#endif  // SERVER_RUNTIME_RESOURCES_H_
