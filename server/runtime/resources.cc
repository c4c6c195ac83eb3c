#include "server/runtime/resources.h"

namespace offloadd {
namespace {

Status PopulateOn(Pool& pool, const Region& region, int64_t offset, int64_t bytes) {
  constexpr int64_t kPiece = 8 << 20;
  return pool.Run(RoundUp(bytes, kPiece) / kPiece, [&](int64_t i) {
    return region.Populate(offset + i * kPiece, std::min(kPiece, bytes - i * kPiece));
  });
}

}  // namespace

Resources::Resources(int64_t memory_limit, std::function<Headroom()> headroom, int threads,
                     const std::string& nvme_folder, const std::vector<NumaNode>& nodes)
    : own_budget_(std::in_place, memory_limit, std::move(headroom)),
      own_descriptor_store_(std::in_place),
      budget(*own_budget_),
      descriptor_store(*own_descriptor_store_),
      pool(threads),
      disk(nvme_folder, [this](auto function) { pool.Post(std::move(function)); }) {
  if (nodes.size() < 2) return;
  int64_t cpus = 0;
  for (const NumaNode& each : nodes) cpus += std::ssize(each.cpus);
  for (const NumaNode& each : nodes) {
    // Rounded up. The whole pool's limit holds even so.
    parts_.emplace_back(
        *this, static_cast<int>(RoundUp(threads * std::ssize(each.cpus), cpus) / cpus), each);
  }
}

Resources::Resources(Resources& whole, int threads, const NumaNode& node)
    : budget(whole.budget),
      descriptor_store(whole.descriptor_store),
      pool(whole.pool, threads, node.cpus),
      disk(whole.disk.folder(), [this](auto function) { pool.Post(std::move(function)); }),
      node(node.id) {}

Resources& Resources::For(const wire::Open& open) {
  for (Resources& part : parts_) {
    if (open.has_numa_node() && part.node == open.numa_node()) return part;
  }
  return *this;
}

Status Resources::CheckDescriptors() const {
  RETURN_IF_ERROR(descriptor_store.CheckRoom());
  return CheckDescriptorsFor(Claimant::kNewJob);
}

StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool) {
  ASSIGN_OR_RETURN(Region region, Region::Create(name, bytes));
  RETURN_IF_ERROR(PopulateOn(pool, region, 0, region.size()));
  return region;
}

StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Resources& resources) {
  ASSIGN_OR_RETURN(Region region, Region::Create(name, bytes));
  RETURN_IF_ERROR(resources.budget.Touch(region.size(), [&](int64_t offset, int64_t count) {
    return PopulateOn(resources.pool, region, offset, count);
  }));
  return region;
}

StatusOr<KeptRegion> KeptRegion::Create(const char* name, int64_t bytes, Resources& resources) {
  ASSIGN_OR_RETURN(Region region, AllocateRegion(name, bytes, resources));
  DescriptorStore::Ticket ticket = resources.descriptor_store.Put(region.fd());
  return KeptRegion{std::move(region), std::move(ticket)};
}

StatusOr<KeptRegion> KeptRegion::Recover(int64_t id, Resources& resources) {
  DescriptorStore::Ticket ticket;
  ASSIGN_OR_RETURN(UniqueFd fd, resources.descriptor_store.Claim(id, ticket));
  ASSIGN_OR_RETURN(Region region, Region::Adopt(std::move(fd)));
  return KeptRegion{std::move(region), std::move(ticket)};
}

}  // namespace offloadd
