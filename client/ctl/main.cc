#include <getopt.h>

#include <iostream>

#include "absl/strings/numbers.h"
#include "client/ctl/daemon.h"
#include "client/ctl/export.h"
#include "client/ctl/report.h"
#include "proto/limits.h"
#include "proto/text.h"

namespace offloadd {
namespace {

constexpr char kUsage[] = R"(usage: offloadctl [--address ADDRESS] COMMAND [--json]

  status                  the daemon's version, threads and memory
  jobs                    a line for each shard of each job
  inspect [JOB [TENSOR]]  a job's tensors, or the norms of one tensor's state
  drop JOB                free a job's state on this daemon
      --force             even if it has a trainer
  export SOURCE TARGET    write the whole weights of a checkpoint's folder, or of a JOB, to
                          TARGET/model.safetensors, or to TARGET if it ends in .safetensors
      --dtype DTYPE       float32, bfloat16 or float16 (default: the model's)
      --stage N           only those of one model-parallel rank

JOB is a name, an id or the start of one. inspect needs none if there is one job.

  --address ADDRESS       unix:PATH or HOST:PORT (default: OFFLOADD_ADDRESS, then the system's
                          daemon, then the one that your trainer started). export takes one for
                          each daemon that holds a part of the job
  --json                  print JSON
  --help, --version
)";

using Stub = DaemonClient::Stub;

struct Command {
  std::vector<std::string> words;
  ExportOptions exporting;
  bool json = false;
  bool force = false;
  std::string print;  // Only print this.
};

StatusOr<DType> ParseDType(const std::string& text) {
  for (const auto& [dtype, alias] :
       {std::pair(DType::kFloat32, "fp32"), std::pair(DType::kBFloat16, "bf16"),
        std::pair(DType::kFloat16, "fp16")}) {
    if (text == NameOf(dtype) || text == alias) return dtype;
  }
  return Invalid("--dtype: ", Quoted(text), " is not float32, bfloat16 or float16");
}

StatusOr<Command> Parse(int argc, char** argv) {
  const option flags[] = {{"address", 1, nullptr, 'a'}, {"json", 0, nullptr, 'j'},
                          {"force", 0, nullptr, 'f'},   {"dtype", 1, nullptr, 'd'},
                          {"stage", 1, nullptr, 's'},   {"help", 0, nullptr, 'h'},
                          {"version", 0, nullptr, 'v'}, {}};
  Command command;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    if (flag == '?') return Invalid("see offloadctl --help");
    if (flag == 'a') command.exporting.addresses.emplace_back(optarg);
    if (flag == 'h') command.print = kUsage;
    if (flag == 'v') command.print = absl::StrCat("offloadctl ", kVersion, "\n");
    command.json |= flag == 'j';
    command.force |= flag == 'f';
    if (flag == 'd') {
      ASSIGN_OR_RETURN(command.exporting.dtype, ParseDType(optarg));
    }
    int stage = 0;
    if (flag == 's' && (!absl::SimpleAtoi(optarg, &stage) || stage < 0)) {
      return Invalid("--stage: ", Quoted(optarg), " is not a model-parallel rank");
    }
    if (flag == 's') command.exporting.stage = stage;
  }
  command.words = {argv + optind, argv + argc};
  if (command.exporting.addresses.empty()) command.exporting.addresses.emplace_back();
  return command;
}

Status CheckWords(const Command& command) {
  const struct {
    const char* name;
    size_t least, most;
  } forms[] = {
      {"status", 1, 1}, {"jobs", 1, 1}, {"inspect", 1, 3}, {"drop", 2, 2}, {"export", 3, 3}};
  const std::vector<std::string>& words = command.words;
  if (words.empty()) return Invalid("no command: see offloadctl --help");
  for (const auto& [name, least, most] : forms) {
    if (words[0] != name) continue;
    if (words.size() > most) return Invalid("unexpected argument ", Quoted(words.back()));
    if (words.size() < least || (least > 1 && (words[1].empty() || words.back().empty()))) {
      return Invalid(name, " needs more arguments: see offloadctl --help");
    }
    return {};
  }
  return Invalid("unknown command ", Quoted(words[0]), ": see offloadctl --help");
}

StatusOr<v1::InspectJobResponse> Inspect(DaemonClient& daemon, std::vector<std::string> words) {
  words.resize(3);
  ASSIGN_OR_RETURN(const v1::Job job, daemon.FindJob(words[1]));
  if (!IsUtf8(words[2])) return Invalid("a tensor's name is UTF-8");
  v1::InspectJobRequest request;
  request.set_id(job.id());
  request.set_tensor(words[2]);
  return daemon.Ask(&Stub::InspectJob, request);
}

StatusOr<v1::DropJobResponse> Drop(DaemonClient& daemon, const Command& command) {
  ASSIGN_OR_RETURN(const v1::Job job, daemon.FindJob(command.words[1]));
  v1::DropJobRequest request;
  request.set_id(job.id());
  request.set_force(command.force);
  return daemon.Ask(&Stub::DropJob, request);
}

Status Run(Command command) {
  if (!command.print.empty()) {
    std::cout << command.print;
    return {};
  }
  RETURN_IF_ERROR(CheckWords(command));
  const auto show = [&](const auto& answer) {
    if (answer.ok()) command.json ? PrintJson(*answer) : Print(*answer);
    return answer.status();
  };
  const std::string& name = command.words[0];
  if (name == "export") {
    command.exporting.source = command.words[1];
    command.exporting.target = command.words[2];
    return show(Export(command.exporting));
  }
  ASSIGN_OR_RETURN(DaemonClient daemon, DaemonClient::Find(command.exporting.addresses.back()));
  if (name == "status") return show(daemon.Ask(&Stub::GetStatus));
  if (name == "jobs") return show(daemon.Ask(&Stub::ListJobs));
  if (name == "drop") return show(Drop(daemon, command));
  return show(Inspect(daemon, command.words));
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) {
  absl::Status status;
  try {
    const auto command = offloadd::Parse(argc, argv);
    status = command.ok() ? offloadd::Run(*command) : command.status();
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (status.ok()) return 0;
  std::cerr << "offloadctl: " << offloadd::Printable(std::string(status.message())) << "\n";
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
