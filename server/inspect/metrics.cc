#include "server/inspect/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include "server/inspect/inspection.h"

namespace offloadd {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Families {
 public:
  // A name that ends in _total is a counter.
  void Add(const std::string& name, const char* help, const Labels& labels, double value) {
    prometheus::MetricFamily& family = by_name_[name];
    family.name = "offloadd_" + name;
    family.help = help;
    family.type =
        name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    family.metric.push_back({.label = labels, .counter = {value}, .gauge = {value}});
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(by_name_.size());
    for (auto& [name, family] : by_name_) families.push_back(std::move(family));
    return families;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> by_name_;
};

void AddShardMetrics(Shard& shard, Families& out) {
  const ShardSummary summary = shard.Summarize();
  const StepHistory::Totals totals = shard.history()->totals();
  const wire::Open& open = shard.identity();
  // Not `job`, which is Prometheus's own.
  const Labels labels = {{"job_id", JobIdText(open.job_id())},
                         {"job_name", Printable(open.name())},
                         {"rank", absl::StrCat(open.rank())},
                         {"model_parallel_rank", absl::StrCat(open.model_parallel_rank())}};
  const auto add = [&](const char* name, const char* help, double value) {
    out.Add(name, help, labels, value);
  };
  add("shard_parameters", "Parameters in the shard.", summary.parameters);
  add("shard_memory_bytes", "RAM admitted for the shard.", summary.memory_bytes);
  add("shard_nvme_bytes", "The shard's state on NVMe.", summary.disk_bytes);
  add("shard_has_trainer", "1 while a trainer is connected.",
      shard.attachment().client().empty() ? 0 : 1);
  add("steps_total", "Steps applied.", summary.steps);
  add("skipped_steps_total", "Steps skipped for a gradient that was not finite.",
      summary.skipped_steps);
  add("updates_total", "Updates that this daemon has run.", totals.updates);
  add("update_seconds_total", "Their time.", totals.update_seconds);
  add("update_bytes_total", "What they have read and written.", totals.update_bytes);
  add("trainer_waited_seconds_total", "The trainer's time in the library's calls for steps.",
      totals.waited_seconds);
  for (const v1::StepEvent& last : shard.history()->After(0, 1)) {
    add("early_share", "The share of the last step's weights that came from a forecast.",
        last.early());
  }
  if (!summary.grad_norm || summary.settings->groups().empty()) return;
  add("grad_norm", "The last step's global gradient norm, before clipping.", *summary.grad_norm);
  add("loss_scale", "The last step's loss scale.", summary.settings->loss_scale());
  add("learning_rate", "The first group's rate in the last step.",
      summary.settings->groups(0).lr());
}

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(const Registry& registry) : registry_(registry) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const v1::GetStatusResponse status = GetStatus(registry_);
    Families out;
    out.Add("info", "Always 1.", {{"version", status.version()}, {"simd", status.simd()}}, 1);
    out.Add("threads", "Threads for updates.", {}, status.threads());
    out.Add("jobs", "Jobs that have a shard here.", {}, status.jobs());
    out.Add("memory_used_bytes", "RAM admitted for jobs.", {}, status.memory_used_bytes());
    out.Add("memory_available_bytes", "RAM that a new job may take.", {},
            status.memory_available_bytes());
    out.Add("nvme_available_bytes", "Free space in the NVMe folder.", {},
            status.nvme_available_bytes());
    out.Add("refusals_total", "Requests refused for want of RAM.", {},
            registry_.resources().budget.refusals());
    out.Add("start_time_seconds", "When the daemon started, in Unix time.", {}, started_);
    for (const auto& shard : registry_.All()) AddShardMetrics(*shard, out);
    return out.Take();
  }

 private:
  const Registry& registry_;
  const double started_ = UnixTime();
};

class RunningMetrics final : public MetricsServer {
 public:
  RunningMetrics(const std::string& address, const Registry& registry)
      : collector_(std::make_shared<Collector>(registry)),
        exposer_(std::vector<std::string>{"listening_ports", address, "num_threads", "4",
                                          "request_timeout_ms", "5000"}) {
    exposer_.RegisterCollectable(collector_);
  }

  int port() const override { return exposer_.GetListeningPorts().at(0); }

 private:
  const std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& address,
                                                              const Registry& registry) {
  try {
    return std::make_unique<RunningMetrics>(address, registry);
  } catch (const std::runtime_error&) {
    return Error(absl::StatusCode::kUnavailable, "cannot serve metrics on ", Quoted(address),
                 ": the port is in use, or the address is not this machine's");
  }
}

}  // namespace offloadd
