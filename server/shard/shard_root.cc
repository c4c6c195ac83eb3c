#include "server/shard/shard_root.h"

#include <utility>

#include "base/text.h"
#include "proto/limits.h"

namespace offloadd {
namespace {

Status CheckOpen(const wire::Open& open, const Resources& resources) {
  if (open.rank() < 0 || open.rank() >= open.world_size() || open.model_parallel_rank() < 0 ||
      std::ssize(open.program()) > kMaxNameBytes) {
    return Invalid("a shard needs a rank within its world and a short program name");
  }
  if (!wire::Storage_IsValid(open.storage())) return Invalid("unknown storage ", open.storage());
  if (!NamesKnownRule(open)) return Invalid("unknown algorithm or state format");
  if (open.storage() == wire::STORAGE_NVME && resources.disk.folder().empty()) {
    return Invalid(
        "storage=\"nvme\" needs a daemon with --nvme-dir. For one that the library starts, set "
        "OFFLOADD_NVME_DIR");
  }
  return CheckJobName(open.name());
}

}  // namespace

std::string JobIdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

std::string LabelOf(const wire::Open& identity) {
  return absl::StrCat("job ", JobIdText(identity.job_id()),
                      identity.name().empty() ? "" : " " + Quoted(identity.name()), " rank ",
                      identity.rank(), " (", Printable(identity.program()), ")");
}

StatusOr<ShardRoot> ShardRoot::Create(const wire::Open& open, int64_t owner, Resources& machine) {
  Resources& resources = machine.For(open);
  RETURN_IF_ERROR(CheckOpen(open, resources));
  RETURN_IF_ERROR(resources.CheckDescriptors());
  ShardRoot root;
  root.resources_ = &resources;
  root.open_ = open;
  const auto described = static_cast<int>(open.ByteSizeLong());
  const int64_t bytes = WholePages(sizeof(ShardRecord) + described);
  Region region;
  const auto allocate = [&]() -> Status {
    ASSIGN_OR_RETURN(region, AllocateRegion("offloadd-shard", bytes, resources.pool));
    return {};
  };
  ASSIGN_OR_RETURN(root.grant_,
                   resources.budget.Admit(bytes + kSessionBytes, "a job", allocate, kSessionBytes));
  // The record is whole before the descriptor store has it, so no daemon finds half of one.
  *region.At<ShardRecord>(0) = {.layout_version = ShardRecord::kLayoutVersion,
                                .attachment = {.owner = owner},
                                .open_bytes = described,
                                .accumulating = open.accumulate() ? 1 : 0};
  open.SerializeToArray(region.At<char>(sizeof(ShardRecord)), described);
  DescriptorStore::Ticket ticket = resources.descriptor_store.Put(region.fd(), true);
  root.region_ = {std::move(region), std::move(ticket)};
  return root;
}

StatusOr<ShardRoot> ShardRoot::Recover(int64_t id, Resources& machine) {
  ShardRoot root;
  ASSIGN_OR_RETURN(root.region_, KeptRegion::Recover(id, machine));
  ShardRecord& record = root.record();
  if (record.layout_version > ShardRecord::kLayoutVersion) {
    return Error(absl::StatusCode::kUnimplemented, "it has layout ", record.layout_version,
                 ", of a later release");
  }
  if (!root.open_.ParseFromArray(&record + 1, static_cast<int>(record.open_bytes))) {
    return absl::DataLossError("its records are damaged");
  }
  if (!NamesKnownRule(root.open_)) {
    return absl::UnimplementedError("it has an optimizer of a later release");
  }
  root.resources_ = &machine.For(root.open_);
  root.grant_ = machine.budget.Assume(root.region_.size() + kSessionBytes, kSessionBytes);
  if (record.layout_version < 3) record.since_3 = {};
  return root;
}

}  // namespace offloadd
