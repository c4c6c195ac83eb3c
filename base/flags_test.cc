#include "base/flags.h"

#include <gtest/gtest.h>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace offloadd {
namespace {

std::vector<Flag> SampleFlags() {
  return {
      {"socket", "PATH", "where"}, {"socket-mode", "MODE", "who\nmay"}, {"stage", "N"}, {"json"}};
}

// The flags with their values and then the words, or the error.
std::string Parsed(std::vector<const char*> argv) {
  argv.insert(argv.begin(), "program");
  const auto given = ParseArguments(SampleFlags(), static_cast<int>(argv.size()), argv.data());
  if (!given.ok()) return std::string(given.status().message());
  std::string text;
  for (const auto& [name, values] : given->flags) {
    const bool is_switch = name == "json" || name == "help";
    absl::StrAppend(&text, name, is_switch ? "" : "=" + absl::StrJoin(values, "|"), " ");
  }
  return text + "<" + absl::StrJoin(given->words, "|") + ">";
}

TEST(Flags, FollowGnuConventions) {
  EXPECT_EQ(Parsed({}), "<>");
  EXPECT_EQ(Parsed({"a", "--socket", "s", "b", "--json", "c", "-h"}), "help json socket=s <a|b|c>");
  EXPECT_EQ(Parsed({"--stage=1", "--stage", "2", "--json", "--json"}), "json stage=1|2 <>");
  EXPECT_EQ(Parsed({"--st", "1", "--socket-m=6", "--j"}), "json socket-mode=6 stage=1 <>");
  EXPECT_EQ(Parsed({"a", "--", "--json", "--stage=", "--", "-x"}), "<a|--json|--stage=|--|-x>");
}

TEST(Flags, KeepValuesAndWordsAsTyped) {
  EXPECT_EQ(Parsed({"--socket=", "a", "--stage", "", "b"}), "socket= stage= <a|b>");
  EXPECT_EQ(Parsed({"--socket", "--json", "--stage", "-1"}), "socket=--json stage=-1 <>");
  EXPECT_EQ(Parsed({"--socket=a=", "--stage", "[1,2]"}), "socket=a= stage=[1,2] <>");
  EXPECT_EQ(Parsed({"[a,b]", "", "-", "++", "/x", "a b", "\"q\""}), "<[a,b]||-|++|/x|a b|\"q\">");
}

TEST(Flags, ErrorsNameTheArgument) {
  EXPECT_EQ(Parsed({"--sockt=x"}), "unrecognized flag '--sockt'");
  EXPECT_EQ(Parsed({"-x"}), "unrecognized flag '-x'");
  EXPECT_EQ(Parsed({"--\x1b"}), "unrecognized flag " + Quoted("--\x1b"));
  EXPECT_EQ(Parsed({"--sock", "s"}), "the flag '--sock' could be --socket or --socket-mode");
  EXPECT_EQ(Parsed({"--socket"}), "--socket needs a value: PATH");
  EXPECT_EQ(Parsed({"--json=false"}), "--json takes no value");
}

TEST(Flags, HelpHasColumnsAndLeavesOutFlagsWithoutHelp) {
  EXPECT_EQ(DescribeFlags(SampleFlags(), 1, 16),
            " --socket PATH  where\n"
            " --socket-mode MODE\n"
            "                who\n"
            "                may\n");
}

}  // namespace
}  // namespace offloadd
