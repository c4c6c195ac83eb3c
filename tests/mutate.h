// The mutator of the seeded fuzz tests. FUZZ_ROUNDS=N multiplies their length.
#ifndef TESTS_MUTATE_H_
#define TESTS_MUTATE_H_

#include <cstdlib>
#include <random>
#include <string>

namespace offloadd {

inline int64_t FuzzRounds(int64_t usual) {
  const char* factor = getenv("FUZZ_ROUNDS");
  return usual * (factor == nullptr ? 1 : strtoll(factor, nullptr, 10));
}

// Makes one to three edits, to bytes or to what looks like a JSON number.
inline std::string Mutate(std::string bytes, std::mt19937& random) {
  constexpr const char* kWords[] = {"0",
                                    "1",
                                    "2",
                                    "7",
                                    "-1",
                                    "1e999",
                                    "0.5",
                                    "1048577",
                                    "17592186044416",
                                    "9223372036854775807",
                                    "18446744073709551615",
                                    "null",
                                    "[]",
                                    "{}",
                                    "\"\"",
                                    "\"../x\"",
                                    "[[[[[[[[[[[[[[[[[[[",
                                    "\xFF\xFF\xFF\x7F"};
  for (size_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const size_t digit = std::min(bytes.find_first_of("0123456789", at), bytes.size());
    switch (random() % 8) {
      case 0:
        bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
        break;
      case 1:
        bytes[at] = static_cast<char>(random());
        break;
      case 2:
        bytes.erase(at, 1 + random() % 24);
        break;
      case 3:
        bytes.insert(at, bytes.substr(random() % bytes.size(), 1 + random() % 80));
        break;
      default:
        bytes.replace(digit, bytes.find_first_not_of("0123456789", digit) - digit,
                      kWords[random() % std::size(kWords)]);
    }
  }
  return bytes;
}

}  // namespace offloadd

#endif  // TESTS_MUTATE_H_
