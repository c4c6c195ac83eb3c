#include "base/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

namespace offloadd {
namespace {

// What the help calls each flag's value, by the flag's name with its dashes.
using ValueNames = std::map<std::string, std::string>;

// The flags that `start` could stand for.
std::vector<std::string> Candidates(const ValueNames& flags, const std::string& start) {
  if (flags.contains(start)) return {start};
  std::vector<std::string> names;
  for (const auto& [name, value] : flags) {
    if (start.size() > 2 && name.starts_with(start)) names.push_back(name);
  }
  return names;
}

// CLI11 knows no abbreviations, so each becomes a further name of its flag.
std::string NamesOf(const ValueNames& flags, const std::string& name) {
  std::string names = name == "--help" ? "-h,--help" : name;
  for (size_t size = 3; size < name.size(); ++size) {
    const std::string start = name.substr(0, size);
    if (Candidates(flags, start) == std::vector{name}) names += "," + start;
  }
  return names;
}

// In reverse, as CLI11 wants them. It would take the argument after "--name=" for the value, so
// that is split into the name and an empty value.
std::vector<std::string> Reversed(const ValueNames& flags, std::span<const char* const> given) {
  std::vector<std::string> arguments;
  bool only_words = false;
  for (const std::string argument : given) {
    only_words |= argument == "--";
    const auto names = Candidates(flags, argument.substr(0, argument.size() - 1));
    if (!only_words && argument.ends_with('=') && names.size() == 1 &&
        !flags.at(names[0]).empty()) {
      arguments.insert(arguments.end(), {names[0], ""});
    } else {
      arguments.push_back(argument);
    }
  }
  std::ranges::reverse(arguments);
  return arguments;
}

// Words are not a positional option, because CLI11 would read a pattern such as [ab] as a list.
StatusOr<std::vector<std::string>> WordsIn(std::vector<std::string> rest, const ValueNames& flags) {
  const auto mark = std::ranges::find(rest, "--");
  for (const std::string& word : std::span(rest.begin(), mark)) {
    if (word.size() < 2 || word[0] != '-') continue;
    const std::string name = word.substr(0, word.find('='));
    const auto names = Candidates(flags, name);
    if (names.empty()) return Invalid("unrecognized flag ", Quoted(name));
    return Invalid("the flag ", Quoted(name), " could be ", absl::StrJoin(names, " or "));
  }
  if (mark != rest.end()) rest.erase(mark);
  return rest;
}

// Rewords the two errors that are left to CLI11.
Status Explain(const std::string& error) {
  if (const size_t end = error.find(" was given a disallowed"); end != std::string::npos) {
    return Invalid("--", error.substr(0, end), " takes no value");
  }
  return Invalid(Printable(
      absl::StrReplaceAll(error, {{": 1 required ", " needs a value: "}, {" missing", ""}})));
}

}  // namespace

StatusOr<Arguments> ParseArguments(std::span<const Flag> flags, int argc, const char* const* argv) {
  ValueNames all = {{"--help", ""}, {"--version", ""}};
  for (const Flag& flag : flags) all["--" + flag.name] = flag.value;
  CLI::App app;
  app.set_help_flag();
  app.allow_extras();
  for (const auto& [name, value] : all) {
    CLI::Option* option = value.empty() ? app.add_flag(NamesOf(all, name))->disable_flag_override()
                                        : app.add_option(NamesOf(all, name))->type_name(value);
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  }
  try {
    app.parse(Reversed(all, std::span(argv, argc).subspan(std::min(argc, 1))));
  } catch (const CLI::ParseError& error) {
    return Explain(error.what());
  }
  Arguments arguments;
  for (const CLI::Option* option : app.parse_order()) {
    arguments.flags[option->get_lnames()[0]] = option->results();
  }
  ASSIGN_OR_RETURN(arguments.words, WordsIn(app.remaining(), all));
  return arguments;
}

std::string DescribeTerm(const std::string& term, const std::string& description, size_t indent,
                         size_t column) {
  const std::string new_line = "\n" + std::string(column, ' ');
  std::string text = std::string(indent, ' ') + term;
  // help2man tells the two apart by a gap of at least two spaces.
  text += text.size() + 2 <= column ? std::string(column - text.size(), ' ') : new_line;
  return absl::StrCat(text, absl::StrReplaceAll(description, {{"\n", new_line}}), "\n");
}

std::string DescribeFlags(std::span<const Flag> flags, size_t indent, size_t column) {
  std::string text;
  for (const Flag& flag : flags) {
    const std::string term = "--" + flag.name + (flag.value.empty() ? "" : " ") + flag.value;
    if (!flag.help.empty()) text += DescribeTerm(term, flag.help, indent, column);
  }
  return text;
}

}  // namespace offloadd
