#include "client/job/saver.h"

#include <filesystem>
#include <utility>

namespace offloadd {

StatusOr<std::string> AbsoluteFolder(const char* folder) {
  if (folder == nullptr || *folder == '\0') return Invalid("the checkpoint's folder has no name");
  std::error_code error;
  const auto path = std::filesystem::absolute(folder, error);
  if (error) return FileError(error.value(), "find", folder);
  return path.string();
}

Status Saver::BeginCheckpointCall(RankExchange::Intent intent) {
  RETURN_IF_ERROR(pipeline_.Settle("a checkpoint cannot be saved or loaded"));
  RETURN_IF_ERROR(context_.AwaitWorker());
  AwaitLast(/*cancel=*/false);
  return exchange_.AnnounceAll(intent, Status());
}

void Saver::AwaitLast(bool cancel) {
  const std::shared_ptr<BackgroundSave> save = std::exchange(last_, nullptr);
  if (!save) return;
  if (cancel) save->Cancel();
  save->Wait(context_.wait_limit()).IgnoreError();
}

StatusOr<std::shared_ptr<BackgroundSave>> Saver::Start(const char* where,
                                                       const std::optional<GivenStep>& given) {
  RETURN_IF_ERROR(BeginCheckpointCall(RankExchange::Intent::kSave));
  const auto folder = AbsoluteFolder(where);
  Status status = folder.status();
  if (given) status.Update(given->ok() ? CheckPrepare((*given)->prepare, 0) : given->status());
  RETURN_IF_ERROR(exchange_.AgreeAll(status));
  wire::Prepare settings = given ? (*given)->prepare : stepper_.settings();
  stepper_.AddOwnSettings(settings);

  CheckpointWriter::Position position = {context_.model().rank(), context_.data().rank()};
  ASSIGN_OR_RETURN(const auto ranks, exchange_.GatherAllStrings(""));
  for (const auto& stage : ranks) position.stage_sizes.push_back(std::ssize(stage));
  auto writer = std::make_unique<CheckpointWriter>(*folder, std::move(position),
                                                   context_.wait_limit().timeout);
  ASSIGN_OR_RETURN(const std::string name, AgreeOnDataFolder(*writer));

  status = writer->Join(name);
  auto reader = connector_.ReadOwnShard();
  status.Update(reader.status());
  status = exchange_.AgreeAll(SaveFailure(*folder, status));
  if (!status.ok()) return writer->Conclude(status);
  return last_ = std::make_shared<BackgroundSave>(*std::move(reader), std::move(writer),
                                                  std::move(settings), *folder);
}

StatusOr<std::string> Saver::AgreeOnDataFolder(CheckpointWriter& writer) {
  const auto begun = writer.Begin();
  RETURN_IF_ERROR(exchange_.AgreeAll(begun.status()));
  ASSIGN_OR_RETURN(const auto names, exchange_.GatherAllStrings(*begun));
  return names[0][0];
}

Status Saver::Finish() { return exchange_.AgreeAll(last_->Wait(context_.wait_limit())); }

}  // namespace offloadd
