#include "client/ctl/report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ctl/table.h"

namespace offloadd {
namespace {

using absl::StrCat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json ToJson(const Message& message);

Json ValueOf(const Message& message, const FieldDescriptor* field) {
  const auto& get = *message.GetReflection();
  const bool nested = field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
  if (field->is_repeated()) {
    Json list = Json::array();
    for (int i = 0; i < get.FieldSize(message, field); ++i) {
      list.push_back(nested ? ToJson(get.GetRepeatedMessage(message, field, i))
                            : Json(get.GetRepeatedInt64(message, field, i)));
    }
    return list;
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return get.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_INT32:
      return get.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return get.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get.GetDouble(message, field);
    case FieldDescriptor::CPPTYPE_STRING:
      return get.GetString(message, field);
    default:
      return nested && get.HasField(message, field) ? ToJson(get.GetMessage(message, field))
                                                    : Json();
  }
}

// Protobuf's own JSON would put every int64 in quotes.
Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    object[field->name()] = ValueOf(message, field);
  }
  return object;
}

Table JobHeader() {
  return {{"JOB", "NAME", "PROGRAM", "CLIENT", "RANK", "PARAMETERS", "MEMORY", "NVME", "STEPS",
           "SKIPPED", "GRAD NORM", "UPDATE"}};
}

std::string ModelRank(int rank) { return rank == 0 ? "" : StrCat(" (model ", rank, ")"); }

void AddRows(const v1::Job& job, Table& table) {
  for (const v1::Shard& s : job.shards()) {
    table.push_back({job.id(), job.name().empty() ? "-" : job.name(), job.program(),
                     s.client().empty() ? "none" : s.client(),
                     StrCat(s.rank(), "/", job.world_size(), ModelRank(s.model_parallel_rank())),
                     StrCat(s.parameters()), FormatBytes(s.memory_bytes()),
                     s.nvme_bytes() == 0 ? "-" : FormatBytes(s.nvme_bytes()), StrCat(s.steps()),
                     StrCat(s.skipped_steps()), absl::StrFormat("%.4g", s.grad_norm()),
                     absl::StrFormat("%.1f ms", s.update_seconds() * 1e3)});
  }
}

}  // namespace

void Print(const v1::GetStatusResponse& s) {
  Print(
      {{"offloadd", StrCat(s.version(), ", pid ", s.pid())},
       {"threads", StrCat(s.threads(), " (", s.simd(), ")")},
       {"memory", StrCat(FormatBytes(s.memory_used_bytes()), " used, ",
                         FormatBytes(s.memory_available_bytes()), " available ", s.memory_bound())},
       {"nvme", s.nvme_dir().empty() ? "none" : s.nvme_dir()},
       {"restart", s.supervised() ? "keeps jobs, through systemd" : "ends all jobs"},
       {"jobs", StrCat(s.jobs())}});
}

void Print(const v1::ListJobsResponse& list) {
  Table table = JobHeader();
  for (const v1::Job& job : list.jobs()) AddRows(job, table);
  Print(list.jobs().empty() ? Table{{"no jobs"}} : table);
}

void Print(const v1::InspectJobResponse& job) {
  Table table = JobHeader();
  AddRows(job.job(), table);
  Print(table);
  std::cout << "\n";
  table = {{"TENSOR", "SHAPE", "DTYPE", "GROUP", "STEPS", "ELEMENTS HERE"}};
  for (const v1::TensorInfo& t : job.tensors()) {
    table.push_back({t.name() + ModelRank(t.model_parallel_rank()),
                     StrCat("[", absl::StrJoin(t.shape(), ", "), "]"), t.dtype(), StrCat(t.group()),
                     StrCat(t.steps()), StrCat(t.elements_here())});
    if (!t.has_norms()) continue;
    if (table.size() == 2)
      table[0].insert(table[0].end(), {"|MASTER|", "|EXP_AVG|", "|EXP_AVG_SQ|"});
    for (const double norm : {t.norms().master(), t.norms().exp_avg(), t.norms().exp_avg_sq()}) {
      table.back().push_back(StrCat(norm));
    }
  }
  Print(table);
}

void Print(const v1::DropJobResponse& dropped) {
  std::cout << "freed " << dropped.shards() << (dropped.shards() == 1 ? " shard\n" : " shards\n");
}

void Print(const Exported& e) {
  std::cout << "wrote " << e.tensors << " trainable tensors of the "
            << (e.live ? "live job" : "checkpoint") << " at step " << e.step << " to "
            << Printable(e.path) << " (" << FormatBytes(e.bytes) << ")\n";
}

void PrintJson(const Exported& e) {
  const Json json = {{"path", e.path},
                     {"live", e.live},
                     {"step", e.step},
                     {"tensors", e.tensors},
                     {"bytes", e.bytes}};
  std::cout << json.dump(2, ' ', true, Json::error_handler_t::replace) << "\n";
}

void PrintJson(const Message& message) { std::cout << ToJson(message).dump(2, ' ', true) << "\n"; }

}  // namespace offloadd
