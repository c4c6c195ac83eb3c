#include "client/ctl/sizing.h"

#include <filesystem>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/host.h"
#include "base/text.h"
#include "client/ctl/busy_estimate.h"
#include "client/ctl/daemon.h"
#include "client/ctl/deepspeed_config.h"
#include "client/ctl/model_size.h"
#include "kernels/update_rules.h"
#include "proto/limits.h"
#include "storage/state/disk.h"

namespace offloadd {
namespace {

// The daemon's resident size with one small job, and what it keeps for each tensor. Measured.
constexpr int64_t kIdleDaemonBytes = 22 << 20, kBytesForATensor = 2048;

enum class Storage { kRam, kNvme, kAuto };
enum class WeightPlace { kGpu, kHost, kNvme };

struct Setup {
  ModelSize model;
  int64_t trainable = 0, element = 2, slot_element = 2;
  UpdateRule rule = {};
  int passes = 1;
  bool requires_early = false;
  int64_t ranks = 1, nodes = 1, copies = 1;
  bool accumulate = false, sharded = false;
  Storage storage = Storage::kRam;
  WeightPlace weights_on = WeightPlace::kGpu;
};

// Of one node, but the GPU's, which is of each. What is there is negative if it is not known.
struct Amounts {
  int64_t ram = 0, nvme = 0, gpu = 0;
};

StatusOr<Setup> SetupOf(const Command& command) {
  Setup setup = {.accumulate = command.Has("accumulate"), .sharded = command.Has("sharded")};
  ASSIGN_OR_RETURN(setup.model, ModelSize::Of(command.words[0]));
  ASSIGN_OR_RETURN(const ModelSize trained, command.Has("trainable")
                                                ? ModelSize::OfCount(command.Text("trainable"))
                                                : setup.model);
  if (trained.parameters > setup.model.parameters)
    return Invalid("--trainable is more than the model has");
  setup.trainable = trained.parameters;
  ASSIGN_OR_RETURN(const auto dtype, command.Dtype());
  setup.element = SizeOf(dtype.value_or(DType::kBFloat16));
  setup.slot_element = command.Has("fp32-gradients") ? SizeOf(DType::kFloat32) : setup.element;
  ASSIGN_OR_RETURN(setup.rule, command.Rule());
  ASSIGN_OR_RETURN(setup.passes, command.Number("passes", 1, 1));
  setup.accumulate |= setup.passes > 1;
  setup.requires_early = command.Has("early-update");
  ASSIGN_OR_RETURN(const int storage, command.Choice("storage", {"ram", "nvme", "auto"}));
  setup.storage = static_cast<Storage>(storage);
  ASSIGN_OR_RETURN(const int place, command.Choice("weights-on", {"gpu", "cpu", "nvme"}));
  setup.weights_on = static_cast<WeightPlace>(place);
  if (place != 0 && !setup.sharded) return Invalid("--weights-on needs --sharded");
  ASSIGN_OR_RETURN(setup.ranks, command.Number("ranks", 1, 1));
  ASSIGN_OR_RETURN(setup.nodes, command.Number("nodes", 1, 1));
  ASSIGN_OR_RETURN(setup.copies, command.Number("copies", 1, 1));
  if (setup.copies > 1 && (!setup.sharded || setup.ranks * setup.nodes % setup.copies != 0)) {
    return Invalid("--copies needs --sharded, and must divide the ranks of all nodes together");
  }
  return setup;
}

StatusOr<Amounts> WhatThereIs(const Command& command, const std::string& where,
                              std::string& bound) {
  const Headroom host = MemoryHeadroom("");
  Amounts there = {host.bytes - host.bytes / 256 - kDaemonOwnBytes, -1, -1};
  bound = host.bound;
  ASSIGN_OR_RETURN(const Address address, Address::Resolve(where));
  // The library would start one of its own, with the job's NVMe folder.
  const auto daemon =
      address.on_demand ? absl::NotFoundError("") : DaemonClient::Find(address.ToString());
  const auto status = daemon.ok() ? daemon->Ask(&DaemonClient::Stub::GetStatus) : daemon.status();
  if (status.ok()) {
    there = {status->memory_available_bytes(), status->nvme_available_bytes(), -1};
    bound = "to the daemon, " + status->memory_bound();
  } else if (!address.on_demand && !command.Has("memory")) {
    return status.status();
  }
  if (command.Has("memory")) {
    ASSIGN_OR_RETURN(const int64_t bytes, command.Bytes("memory"));
    there.ram = std::max<int64_t>(bytes - bytes / 256 - kDaemonOwnBytes, 0);
    bound = "of --memory";
  }
  const std::string folder = command.Has("nvme-dir") || status.ok() ? command.Text("nvme-dir")
                                                                    : Variable("OFFLOADD_NVME_DIR");
  if (!folder.empty() && (there.nvme = FreeBytesIn(folder)) == 0) {
    return Invalid("the NVMe folder ", Quoted(folder), " does not exist, or is full");
  }
  std::error_code ignored;
  if (status.ok() && !folder.empty() &&
      !std::filesystem::equivalent(folder, status->nvme_dir(), ignored)) {
    std::cerr << "offloadctl: warning: the daemon would first need --nvme-dir " << Quoted(folder)
              << "\n";
  }
  if (command.Has("gpu-memory")) {
    ASSIGN_OR_RETURN(there.gpu, command.Bytes("gpu-memory"));
  }
  return there;
}

// What the early update takes on a node, or zero if the job cannot have it.
int64_t EarlyBytesOf(const Setup& s, int64_t nvme_bytes) {
  return s.slot_element == 2 && nvme_bytes == 0 ? s.trainable / s.nodes * 27 / 8 : 0;
}

// Less the daemon's own. It follows the daemon's admission, and a test compares the two.
Amounts NeedsOf(const Setup& s, int64_t ram_there) {
  const int64_t world = s.ranks * s.nodes;
  const int64_t each = RoundUp(s.trainable, world * StoreShape::kAlignment) / world;
  int64_t ram = each * s.slot_element + each / 80 + s.model.tensors * kBytesForATensor, nvme = 0;
  for (const StateSchema schema :
       {s.accumulate ? kGradientSumSchema : StateSchema(), s.rule.schema}) {
    if (schema.size() == 0) continue;
    const StoreShape shape = {schema, each};
    const int64_t room = ram_there / 5 * 4 / s.ranks - (16 << 20) - ram;
    Split split = {shape, s.storage == Storage::kNvme ? 0 : shape.blocks()};
    if (s.storage == Storage::kAuto) split = Split::Fitting(shape, room);
    ram += RamBytes(split.ram()) + Disk::BufferBytes(split.disk());
    nvme += Disk::FileBytes(split.disk());
  }
  if (s.requires_early) ram += EarlyBytesOf(s, nvme) / s.ranks;
  const int64_t weights = s.model.parameters / (s.sharded ? world / s.copies : 1);
  const int64_t buckets =
      4 * std::min<int64_t>(s.sharded ? each : s.trainable, kDefaultBucketElements);
  if (s.weights_on != WeightPlace::kGpu) {  // The job is then on the host, with its buffers.
    (s.weights_on == WeightPlace::kHost ? ram : nvme) += weights * s.element;
    return {ram * s.ranks, nvme * s.ranks, std::min(s.model.largest, s.trainable) * s.element};
  }
  return {
      ram * s.ranks, nvme * s.ranks,
      (weights + std::min(s.model.largest, s.trainable)) * s.element + buckets * s.slot_element};
}

bool RamFits(const Setup& setup, const Amounts& there) {
  constexpr int64_t kStepRecordBytes = 3
                                       << 20;  // What a shard is admitted for its steps' settings.
  return NeedsOf(setup, there.ram).ram + setup.ranks * (kSessionBytes + kStepRecordBytes) <=
         there.ram;
}

std::string AdviceFor(const Setup& setup, const Amounts& needs, const Amounts& there) {
  Setup other = setup;
  std::string formats;
  for (const StateFormat format : {StateFormat::kCompact, StateFormat::kBFloat16}) {
    other.rule = RuleOf(setup.rule.algorithm, format, setup.rule.averaged);
    if (RamFits(other, there))
      formats = absl::StrCat(". It also fits with state_format=\"", NameOf(format), "\"");
  }
  other = setup;
  other.storage = Storage::kAuto;
  if (!RamFits(setup, there) && RamFits(other, there)) {
    return absl::StrCat("RAM is short. With the optimizer's storage=\"auto\" it fits, given ",
                        FormatBytes(NeedsOf(other, there.ram).nvme), " of NVMe", formats);
  }
  if (!RamFits(setup, there))
    return "RAM is short even with NVMe: use more nodes, or train fewer parameters" + formats;
  if (there.nvme >= 0 && needs.nvme > there.nvme)
    return "NVMe is short: give the daemon an --nvme-dir with room";
  if (there.gpu >= 0 && needs.gpu > there.gpu) {
    return setup.sharded ? "GPU memory is short: use more ranks, or offload_param"
                         : "GPU memory is short: shard the weights with stage 3 (--sharded)";
  }
  return "";
}

// None without --tokens, or with state on NVMe, whose speed plan does not know.
StatusOr<std::optional<double>> BusyOf(const Command& command, const Setup& s, const Amounts& needs,
                                       const Amounts& there) {
  ASSIGN_OR_RETURN(const int tokens, command.Number("tokens", 1, 0));
  ASSIGN_OR_RETURN(const int tflops, command.Number("tflops", 1, 400));
  ASSIGN_OR_RETURN(const int64_t bandwidth,
                   command.Has("bandwidth") ? command.Bytes("bandwidth") : 100'000'000'000);
  if (bandwidth < 100'000'000) return Invalid("--bandwidth is too low: give a unit, as in 100GB");
  if (tokens == 0 || needs.nvme > 0) return std::nullopt;
  const int64_t early_bytes = EarlyBytesOf(s, 0);
  return EstimateBusy(
      {.forward_seconds = 2e-12 * s.model.parameters * tokens / s.passes / tflops,
       .passes = s.passes,
       .seconds_per_byte = 1.0 * s.trainable / s.nodes / bandwidth,
       .state_bytes = s.rule.schema.element_bytes(),
       .slot_bytes = s.slot_element,
       .early = early_bytes > 0 && (s.requires_early || there.ram - needs.ram >= 2 * early_bytes)});
}

}  // namespace

StatusOr<Output> ReportPlan(const Command& command) {
  ASSIGN_OR_RETURN(const Command configured, WithDeepSpeedConfig(command));
  ASSIGN_OR_RETURN(const Setup setup, SetupOf(configured));
  std::string bound;
  Amounts there = {INT64_MAX, INT64_MAX, INT64_MAX};
  for (const std::string& address : command.addresses) {  // The least of any node.
    std::string its_bound;
    ASSIGN_OR_RETURN(const Amounts its, WhatThereIs(command, address, its_bound));
    if (its.ram < there.ram) bound = its_bound;
    there = {std::min(there.ram, its.ram), std::min(there.nvme, its.nvme), its.gpu};
  }
  const Amounts needs = NeedsOf(setup, there.ram);
  const std::string advice = AdviceFor(setup, needs, there);
  ASSIGN_OR_RETURN(const std::optional<double> busy, BusyOf(configured, setup, needs, there));
  const int64_t optional = setup.requires_early ? 0 : EarlyBytesOf(setup, needs.nvme);
  const int64_t peak = needs.ram + kIdleDaemonBytes;
  const auto text = [](int64_t bytes) { return bytes < 0 ? "not checked" : FormatBytes(bytes); };
  const auto json = [](int64_t bytes) { return bytes < 0 ? OrderedJson() : OrderedJson(bytes); };
  Output output;
  output.text = absl::StrCat(
      FormatCount(setup.model.parameters), " parameters, ", FormatCount(setup.trainable),
      " trainable, on ", setup.nodes, setup.nodes == 1 ? " node of " : " nodes of ", setup.ranks,
      setup.ranks == 1 ? " rank\n\n" : " ranks\n\n",
      Aligned({{"", "NEEDS", "AVAILABLE"},
               {"RAM, each node", FormatBytes(peak), text(there.ram) + " " + bound},
               {"NVMe, each node", needs.nvme == 0 ? "none" : FormatBytes(needs.nvme),
                needs.nvme == 0 ? "" : text(there.nvme)},
               {"GPU, each rank", FormatBytes(needs.gpu), text(there.gpu)}}),
      "\nOn top come the trainers' own RAM, and on the GPU activations",
      setup.sharded ? ", gathered layers" : "", setup.model.largest == 0 ? ", one gradient" : "",
      " and CUDA's context.\n",
      optional > 0 ? absl::StrCat("The early update takes ", FormatBytes(optional),
                                  " more RAM while that is free.\n")
                   : "",
      busy ? absl::StrFormat("The GPU will compute for about %.0f%% of each step.\n", 100 * *busy)
           : "",
      !busy && command.Has("tokens")
          ? "With state on NVMe, plan cannot say how busy the GPU will be.\n"
          : "",
      advice.empty() ? "It fits.\n" : "");
  output.json = {{"parameters", setup.model.parameters},
                 {"trainable", setup.trainable},
                 {"ram_bytes", peak},
                 {"ram_available_bytes", there.ram},
                 {"nvme_bytes", needs.nvme},
                 {"nvme_available_bytes", json(there.nvme)},
                 {"gpu_bytes", needs.gpu},
                 {"gpu_available_bytes", json(there.gpu)},
                 {"optional_ram_bytes", optional},
                 {"busy", busy ? OrderedJson(*busy) : OrderedJson()},
                 {"fits", advice.empty()},
                 {"advice", advice}};
  if (!advice.empty()) output.status = absl::ResourceExhaustedError("it does not fit. " + advice);
  return output;
}

}  // namespace offloadd
