#include "client/ctl/report.h"

#include <iostream>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "client/ctl/export.h"
#include "kernels/update_rules.h"
#include "proto/plane_figures.h"

namespace offloadd {
namespace {

using absl::StrCat;

std::string ModelRank(int rank) { return rank == 0 ? "" : StrCat(" (model ", rank, ")"); }

void WarnIfPartial(const v1::Job& job) {
  std::map<int, int> ranks;  // By stage.
  for (const v1::Shard& shard : job.shards()) ++ranks[shard.model_parallel_rank()];
  for (const auto& [stage, count] : ranks) {
    if (count >= job.world_size()) continue;
    std::cerr << "offloadctl: warning: this covers " << count << " of " << job.world_size()
              << " ranks" << ModelRank(stage) << ": give --address for each of the job's daemons\n";
  }
}

Table StatusTable(const v1::GetStatusResponse& s) {
  return {
      {"offloadd", StrCat(s.version(), ", pid ", s.pid())},
      {"threads", StrCat(s.threads(), " (", s.simd(), ")")},
      {"memory", StrCat(FormatBytes(s.memory_used_bytes()), " used, ",
                        FormatBytes(s.memory_available_bytes()), " available ", s.memory_bound())},
      {"nvme", s.nvme_dir().empty() ? "none"
                                    : StrCat(s.nvme_dir(), ", ",
                                             FormatBytes(s.nvme_available_bytes()), " available")},
      {"restart", s.supervised() ? "keeps jobs, through systemd" : "ends all jobs"},
      {"jobs", StrCat(s.jobs())}};
}

std::string JobsText(const DaemonGroup& daemons, const std::vector<v1::Job>& jobs) {
  const bool several = daemons.all().size() > 1;
  Table table = {{"JOB", "NAME", "PROGRAM", "CLIENT", "RANK", "PARAMETERS", "MEMORY", "NVME",
                  "STEPS", "SKIPPED", "GRAD NORM", "UPDATE", several ? "DAEMON" : ""}};
  for (const v1::Job& job : jobs) {
    for (const v1::Shard& s : job.shards()) {
      table.push_back({job.id(), job.name().empty() ? "-" : job.name(), job.program(),
                       s.client().empty() ? "none" : s.client(), RankText(job, s),
                       StrCat(s.parameters()), FormatBytes(s.memory_bytes()),
                       s.nvme_bytes() == 0 ? "-" : FormatBytes(s.nvme_bytes()), StrCat(s.steps()),
                       StrCat(s.skipped_steps()), s.has_grad_norm() ? Rounded(s.grad_norm()) : "-",
                       absl::StrFormat("%.1f ms", s.update_seconds() * 1e3),
                       several ? s.address() : ""});
    }
  }
  return jobs.empty() ? "no jobs\n" : Aligned(table);
}

std::string SettingsText(const v1::InspectJobResponse& answer) {
  const v1::Job& job = answer.job();
  if (job.optimizer().empty()) return "";
  std::string text = StrCat("step ", answer.step(), " of ", Printable(job.optimizer()),
                            ", storage ", Printable(job.storage()));
  if (!job.state_format().empty() && job.state_format() != "fp32")
    absl::StrAppend(&text, ", format ", Printable(job.state_format()));
  if (job.groups().empty()) return text + "\n";
  absl::StrAppend(&text, ", loss scale ", job.loss_scale(), ", max_grad_norm ",
                  job.max_grad_norm() > 0 ? Rounded(job.max_grad_norm()) : "none", "\n");
  if (const std::string skip = LastSkipText(job); !skip.empty()) text += skip + "\n";
  Table table = {{"GROUP", "LR", "BETAS", "EPS", "WEIGHT DECAY"}};
  for (const v1::GroupSettings& g : job.groups()) {
    table.push_back({StrCat(table.size() - 1), Rounded(g.lr()),
                     g.beta2() == 0 ? StrCat(g.beta1()) : StrCat(g.beta1(), ", ", g.beta2()),
                     Rounded(g.eps()),
                     StrCat(g.weight_decay(),
                            g.weight_decay() != 0 && !g.decoupled_weight_decay() ? " (L2)" : "")});
  }
  return text + "\n" + Aligned(table);
}

std::string NonFiniteText(const v1::TensorInfo& t) {
  std::vector<std::string> parts;
  if (t.non_finite_gradients() > 0)
    parts.push_back(StrCat(t.non_finite_gradients(), " in gradient"));
  for (const std::string& plane : PlanesWithFigures()) {
    const int64_t count = FiguresOf(t, plane).non_finite;
    if (count > 0) parts.push_back(StrCat(count, " in ", plane));
  }
  return parts.empty() ? "-" : absl::StrJoin(parts, ", ");
}

// The first daemons named no optimizer, and had only Adam. A later one may name an unknown one.
StateSchema SchemaOf(const v1::Job& job) {
  const auto* rule = std::ranges::find(kUpdateRules, job.optimizer(), &UpdateRule::name);
  const Algorithm algorithm = rule == kUpdateRules.end() ? Algorithm::kAdam : rule->algorithm;
  return RuleOf(algorithm, StateFormat::kFloat32, job.averaged()).states;
}

std::string TensorsText(const v1::InspectJobResponse& answer) {
  const bool norms = !answer.tensors().empty() && answer.tensors(0).has_norms();
  Table table = {
      {"TENSOR", "SHAPE", "DTYPE", "GROUP", "STEPS", "ELEMENTS HERE", "|GRADIENT|", "|UPDATE|"}};
  const StateSchema schema = norms ? SchemaOf(answer.job()) : StateSchema();
  for (const Plane& plane : schema) {
    table[0].push_back(StrCat("|", absl::AsciiStrToUpper(plane.name), "|"));
  }
  table[0].emplace_back("NOT FINITE");
  Table spreads = {{"TENSOR", "STATE", "ZEROS", "FROM", "SPREAD BY POWERS OF 2", "TO"}};
  for (const v1::TensorInfo& t : answer.tensors()) {
    const std::string name = t.name() + ModelRank(t.model_parallel_rank());
    table.push_back({name, StrCat("[", absl::StrJoin(t.shape(), ", "), "]"), t.dtype(),
                     StrCat(t.group()), StrCat(t.steps()), StrCat(t.elements_here()),
                     t.has_gradient_norm() ? Rounded(t.gradient_norm()) : "-",
                     t.has_update_norm() ? Rounded(t.update_norm()) : "-"});
    for (const Plane& plane : schema)
      table.back().push_back(Rounded(FiguresOf(t, plane.name).norm));
    table.back().push_back(NonFiniteText(t));
    for (const v1::Histogram& h : t.histograms()) {
      const auto edge = [&](int bin) {
        return h.counts().empty()
                   ? "-"
                   : absl::StrFormat("%.2g", std::ldexp(1, h.first_exponent() + bin));
      };
      spreads.push_back({name, h.state(), StrCat(h.zeros()), edge(0),
                         Sparkline({h.counts().begin(), h.counts().end()}, true),
                         edge(h.counts_size())});
    }
  }
  return Aligned(table) + (spreads.size() > 1 ? "\n" + Aligned(spreads) : "");
}

StatusOr<Output> ReportSlice(const DaemonGroup& daemons, const v1::Job& job,
                             const Command& command) {
  std::vector<std::string> parts = absl::StrSplit(command.Text("slice"), ':');
  const bool too_many = parts.size() > 3;
  parts.resize(3);
  int64_t begin = 0, end = 0;
  if (too_many || !IsUtf8(parts[0]) ||
      (!parts[1].empty() && (!absl::SimpleAtoi(parts[1], &begin) || begin < 0)) ||
      (!parts[2].empty() && (!absl::SimpleAtoi(parts[2], &end) || end <= begin))) {
    return Invalid("--slice: ", Quoted(command.Text("slice")),
                   " is not STATE:BEGIN:END, such as exp_avg:0:10");
  }
  if (command.words.size() != 2) return Invalid("--slice needs a job and one tensor's name");
  v1::ReadStateRequest request;
  request.set_tensor(command.words[1]);
  request.add_states(parts[0]);
  request.set_offset(begin);
  request.set_count(parts[2].empty() ? 0 : end - begin);
  ASSIGN_OR_RETURN(const int stage, command.Number("stage", 0, 0));
  request.set_model_parallel_rank(stage);
  ASSIGN_OR_RETURN(const auto pieces, daemons.ReadState(job, request));
  Output output = {.json = {{"pieces", OrderedJson::array()}}};
  output.text = pieces.empty() ? "these daemons hold none of that slice\n"
                               : StrCat("step ", pieces[0].step(), "\n");
  for (const v1::ReadStateResponse& piece : pieces) {
    if (command.Has("json")) output.json["pieces"].push_back(ToJson(piece));
    for (int i = 0; !command.Has("json") && i < piece.values_size(); ++i) {
      absl::StrAppendFormat(&output.text, "%d\t%.9g\n", piece.offset() + i, piece.values(i));
    }
  }
  return output;
}

}  // namespace

std::string RankText(const v1::Job& job, const v1::Shard& shard) {
  return StrCat(shard.rank(), "/", job.world_size(), ModelRank(shard.model_parallel_rank()));
}

std::string LastSkipText(const v1::Job& job) {
  v1::StepEvent last;
  for (const v1::Shard& shard : job.shards()) {
    if (shard.last_skipped().sequence() > last.sequence()) last = shard.last_skipped();
  }
  if (last.sequence() == 0) return "";
  std::vector<std::string> names;
  bool more = false;
  for (const v1::Shard& shard : job.shards()) {
    const v1::StepEvent& event = shard.last_skipped();
    if (event.sequence() != last.sequence()) continue;
    more |= event.overflowed_tensors() > event.overflowed_size();
    for (const std::string& name : event.overflowed()) {
      if (std::ranges::count(names, Quoted(name)) == 0) names.push_back(Quoted(name));
    }
  }
  const std::string start = StrCat("the step after ", last.step(), " was skipped: ");
  if (names.empty())
    return start + "the overflow was on another daemon, or reported by the trainer";
  return StrCat(start, absl::StrJoin(names, ", "), more ? " and more" : "", " overflowed");
}

Output ReportStatus(const DaemonGroup& daemons) {
  const auto statuses = daemons.Statuses(Seconds(30));
  Output output;
  for (size_t d = 0; d < statuses.size(); ++d) {
    const auto& status = statuses[d];
    output.status.Update(status.status());
    if (statuses.size() == 1)
      return status.ok() ? Output{Aligned(StatusTable(*status)), ToJson(*status)} : output;
    const std::string address = daemons.all()[d].address().ToString();
    Table table = status.ok() ? StatusTable(*status) : Table{{"offloadd", "does not answer"}};
    table.insert(table.begin(), {"address", address});
    output.text += (d == 0 ? "" : "\n") + Aligned(table);
    OrderedJson json = status.ok() ? ToJson(*status)
                                   : OrderedJson{{"error", std::string(status.status().message())}};
    json["address"] = address;
    output.json["daemons"].push_back(json);
  }
  return output;
}

Output ReportJobs(const DaemonGroup& daemons) {
  Status failure;
  const v1::ListJobsResponse list = daemons.ListJobs(0, Seconds(30), failure);
  if (!failure.ok() && list.jobs().empty()) return {.status = failure};
  return {JobsText(daemons, {list.jobs().begin(), list.jobs().end()}), ToJson(list), failure};
}

StatusOr<Output> ReportInspection(const DaemonGroup& daemons, const Command& command) {
  ASSIGN_OR_RETURN(const v1::Job job,
                   daemons.FindJob(command.words.empty() ? "" : command.words[0]));
  v1::InspectJobRequest request;
  for (size_t i = 1; i < command.words.size(); ++i) {
    if (!IsUtf8(command.words[i])) return Invalid("a tensor's name is UTF-8");
    if (!command.words[i].empty()) request.add_patterns(command.words[i]);
  }
  WarnIfPartial(job);
  if (command.Has("slice")) return ReportSlice(daemons, job, command);
  if (command.Has("stage")) std::cerr << "offloadctl: --stage applies only to --slice\n";
  // Daemons before 0.3 name no optimizer, and know only one tensor's whole name.
  if (job.optimizer().empty() && (request.patterns_size() > 1 || command.Has("histogram"))) {
    return absl::UnimplementedError("the daemon is too old for this: upgrade it");
  }
  if (job.optimizer().empty() && !request.patterns().empty())
    request.set_tensor(request.patterns(0));
  request.set_histograms(command.Has("histogram"));
  ASSIGN_OR_RETURN(const auto answer, daemons.Inspect(job, request));
  return Output{StrCat(JobsText(daemons, {answer.job()}), "\n", SettingsText(answer), "\n",
                       TensorsText(answer)),
                ToJson(answer)};
}

StatusOr<Output> ReportDrop(const DaemonGroup& daemons, const Command& command) {
  ASSIGN_OR_RETURN(const v1::Job job, daemons.FindJob(command.words[0], kSafeIdStart));
  for (const v1::Shard& shard : job.shards()) {
    if (command.Has("stage") && command.Text("stage") != StrCat(shard.model_parallel_rank()))
      return Invalid("drop frees all of a job's stages: leave out --stage");
  }
  ASSIGN_OR_RETURN(const auto dropped, daemons.Drop(job, command.Has("force")));
  WarnIfPartial(job);
  return Output{StrCat("freed ", dropped.shards(), dropped.shards() == 1 ? " shard" : " shards",
                       " of ", job.id(), job.name().empty() ? "" : " " + Quoted(job.name()), "\n"),
                ToJson(dropped)};
}

StatusOr<Output> ReportExport(const Command& command) {
  ExportOptions options = {command.words[0], command.words[1], command.addresses};
  options.force = command.Has("force");
  options.average = command.Has("average");
  ASSIGN_OR_RETURN(options.dtype, command.Dtype());
  if (command.Has("stage")) {
    ASSIGN_OR_RETURN(options.stage, command.Number("stage", 0, 0));
  }
  ASSIGN_OR_RETURN(const Exported e, Export(options));
  return Output{
      StrCat("wrote ", e.tensors, " trainable tensors of the ", e.live ? "live job" : "checkpoint",
             " at step ", e.step, " to ", Printable(e.path), " (", FormatBytes(e.bytes), ")\n"),
      {{"path", e.path},
       {"live", e.live},
       {"step", e.step},
       {"tensors", e.tensors},
       {"bytes", e.bytes}}};
}

}  // namespace offloadd
