#include "server/resources.h"

namespace offloadd {

StatusOr<Region> AllocateRegion(const char* name, int64_t bytes, Pool& pool) {
  constexpr int64_t kPiece = 8 << 20;
  ASSIGN_OR_RETURN(Region region, Region::Create(name, bytes));
  RETURN_IF_ERROR(pool.Run(RoundUp(region.size(), kPiece) / kPiece, [&](int64_t i) {
    return region.Populate(i * kPiece, std::min(kPiece, region.size() - i * kPiece));
  }));
  return region;
}

StatusOr<KeptRegion> KeptRegion::Create(const char* name, int64_t bytes, Resources& resources) {
  ASSIGN_OR_RETURN(Region region, AllocateRegion(name, bytes, resources.pool));
  Vault::Ticket ticket = resources.vault.Put(region.fd());
  return KeptRegion{std::move(region), std::move(ticket)};
}

StatusOr<KeptRegion> KeptRegion::Recover(int64_t id, Resources& resources) {
  Vault::Ticket ticket;
  ASSIGN_OR_RETURN(UniqueFd fd, resources.vault.Claim(id, ticket));
  ASSIGN_OR_RETURN(Region region, Region::Adopt(std::move(fd)));
  return KeptRegion{std::move(region), std::move(ticket)};
}

}  // namespace offloadd
