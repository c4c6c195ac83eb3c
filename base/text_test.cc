#include "base/text.h"

#include <gtest/gtest.h>

namespace offloadd {
namespace {

TEST(Printable, EscapesWhatSteersATerminalAndKeepsOtherScripts) {
  EXPECT_EQ(Printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(Printable("\xC2\x9B"), "\\xc2\\x9b");
  EXPECT_EQ(Printable("\xFF\xE5\xB1"), "\\xff\\xe5\\xb1");
  EXPECT_EQ(Printable("层.0/é"), "层.0/é");
}

TEST(IsUtf8, RefusesOverlongFormsAndSurrogates) {
  EXPECT_TRUE(IsUtf8("层\xF0\x9F\x98\x80"));
  EXPECT_FALSE(IsUtf8("\xC0\xAF"));
  EXPECT_FALSE(IsUtf8("\xED\xA0\x80"));
}

TEST(ParseBytes, TakesTheUsualSpellings) {
  EXPECT_EQ(*ParseBytes("64GiB"), int64_t{64} << 30);
  EXPECT_EQ(*ParseBytes("1.5 gb"), 1'500'000'000);
  EXPECT_EQ(*ParseBytes("512M"), 512 << 20);
  EXPECT_EQ(*ParseBytes("1e3"), 1000);
  for (const char* bad : {"", "GiB", "-1G", "0", "1x", "1bb", "nan", "1e30", "1,5G"}) {
    EXPECT_FALSE(ParseBytes(bad).ok()) << bad;
  }
}

}  // namespace
}  // namespace offloadd
