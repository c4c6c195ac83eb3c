#include "client/ctl/top_frame.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "client/ctl/report.h"

namespace offloadd {
namespace {

constexpr int kLeastSpark = 8, kMostSpark = 60;

struct Column {
  const char* title;
  int order;  // Of staying, as the terminal narrows: 0 stays longest.
  double (*trend)(const v1::StepEvent&) = nullptr;  // Makes it a sparkline.
};

constexpr Column kColumns[] = {
    {"JOB", 0},
    {"RANK", 4},
    {"STEP", 1},
    {"STEP/S", 6},
    {"SKIPS", 7},
    {"NORM", 2},
    {"", 3, [](const v1::StepEvent& e) { return e.grad_norm(); }},
    {"UPDATE", 5},
    {"", 8, [](const v1::StepEvent& e) { return e.skipped() ? NAN : e.update_seconds(); }},
    {"WAITED", 9},
    {"EARLY", 11},
    {"GB/S", 12},
    {"LR", 13},
    {"SCALE", 15},
    {"MEMORY", 10},
    {"PARAMS", 14},
    {"CLIENT", 16}};

std::string RateOf(const v1::Shard& shard) {
  if (shard.client().empty()) return "idle";
  if (shard.recent_size() < 2) return "-";
  const int last = shard.recent_size() - 1, steps = std::min(last, 10);
  const double newest = shard.recent(last).unix_time();
  const double each = (newest - shard.recent(last - steps).unix_time()) / steps;
  // The clock may be another host's, so a few seconds mean nothing.
  return UnixTime() - newest > 5 * each + 10 ? "idle" : absl::StrFormat("%.3g", 1 / each);
}

// One for each of kColumns.
std::vector<std::string> CellsOf(const v1::Job& job, const v1::Shard& shard, int width) {
  v1::StepEvent last;
  for (const v1::StepEvent& event : shard.recent()) last = event.skipped() ? last : event;
  const bool known = last.update_seconds() > 0;
  return {Clipped(Printable(job.name().empty() ? job.id().substr(0, 8) : job.name()),
                  std::max(width / 5, 8)),
          RankText(job, shard),
          absl::StrCat(shard.steps()),
          RateOf(shard),
          absl::StrCat(shard.skipped_steps()),
          shard.has_grad_norm() ? Rounded(shard.grad_norm()) : "-",
          "",
          known ? absl::StrFormat("%.1f ms", last.update_seconds() * 1e3) : "-",
          "",
          known ? absl::StrFormat("%.1f ms", last.waited_seconds() * 1e3) : "-",
          known ? absl::StrFormat("%.0f%%", last.early() * 100) : "-",
          known ? absl::StrFormat("%.1f", 1e-9 * last.update_bytes() / last.update_seconds()) : "-",
          known ? Rounded(last.lr()) : "-",
          known ? absl::StrCat(job.loss_scale()) : "-",
          FormatBytes(shard.memory_bytes()),
          FormatCount(shard.parameters()),
          shard.client().empty() ? "none" : shard.client()};
}

std::string TrendOf(const Column& column, const v1::Shard& shard, int width) {
  std::vector<double> values;
  for (int i = std::max(shard.recent_size() - width, 0); i < shard.recent_size(); ++i) {
    values.push_back(column.trend(shard.recent(i)));
  }
  return Sparkline(values, true) + std::string(width - values.size(), ' ');
}

std::string ShardsText(const v1::ListJobsResponse& list, int width) {
  Table rows(1);
  std::vector<const v1::Shard*> shards = {nullptr};
  for (const Column& column : kColumns) rows[0].emplace_back(column.title);
  for (const v1::Job& job : list.jobs()) {
    for (const v1::Shard& shard : job.shards()) {
      rows.push_back(CellsOf(job, shard, width));
      shards.push_back(&shard);
    }
  }
  int kept = 0, sparks = 0, left = width + 2;
  for (; kept < std::ssize(kColumns); ++kept) {
    const Column* column = std::ranges::find(kColumns, kept, &Column::order);
    int needs = column->trend != nullptr ? kLeastSpark : 0;
    for (const auto& row : rows) needs = std::max(needs, WidthOf(row[column - kColumns]));
    if (needs + 2 > left && kept > 0) break;
    left -= needs + 2;
    sparks += column->trend != nullptr ? 1 : 0;
  }
  const int spark = std::min(kLeastSpark + left / std::max(sparks, 1), kMostSpark);
  Table table(rows.size());
  for (size_t c = 0; c < std::size(kColumns); ++c) {
    for (size_t r = 0; kColumns[c].order < kept && r < rows.size(); ++r) {
      table[r].push_back(r > 0 && kColumns[c].trend != nullptr
                             ? TrendOf(kColumns[c], *shards[r], spark)
                             : rows[r][c]);
    }
  }
  return Aligned(table);
}

std::string DaemonText(const std::string& address, const StatusOr<v1::GetStatusResponse>& status,
                       int width) {
  std::string about(status.status().message());
  if (status.ok()) {
    about = absl::StrCat(FormatBytes(status->memory_used_bytes()), " used, ",
                         FormatBytes(status->memory_available_bytes()), " free");
    if (width >= 100)
      absl::StrAppend(&about, ", ", status->threads(), " threads (", status->simd(), "), version ",
                      status->version());
  }
  const std::string name = Printable(address);
  return name + (WidthOf(name) + 2 + WidthOf(about) > width ? "\n  " : "  ") + Printable(about) +
         "\n";
}

}  // namespace

std::vector<std::string> Draw(const Frame& frame, int width) {
  std::string text;
  for (size_t d = 0; d < frame.addresses.size(); ++d)
    text += DaemonText(frame.addresses[d], frame.statuses[d], width);
  const std::string none = frame.word.empty() ? "no jobs" : "no job matches " + Quoted(frame.word);
  text += "\n" + (frame.jobs.jobs().empty() ? none : ShardsText(frame.jobs, width));
  for (const v1::Job& job : frame.jobs.jobs()) {
    const std::string skip = LastSkipText(job);
    if (skip.empty()) continue;
    const std::string line = absl::StrCat("\n", CellsOf(job, job.shards(0), width)[0], ": ", skip);
    text +=
        WidthOf(line) <= width ? line : absl::StrReplaceAll(line, {{"skipped: ", "skipped:\n  "}});
  }
  std::vector<std::string> lines = absl::StrSplit(absl::StripTrailingAsciiWhitespace(text), '\n');
  for (std::string& line : lines) line = Clipped(line, width);
  return lines;
}

}  // namespace offloadd
