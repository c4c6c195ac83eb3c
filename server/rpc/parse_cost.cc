#include "server/rpc/parse_cost.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

namespace offloadd {

int64_t GrowthInParsing(std::string_view bytes, const google::protobuf::Descriptor& type) {
  using Format = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  int64_t growth = 0;
  for (uint32_t tag = 0, size = 0; (tag = input.ReadTag()) != 0;) {
    growth += 32;
    if (Format::GetTagWireType(tag) == Format::WIRETYPE_START_GROUP) return 64 * std::ssize(bytes);
    if (Format::GetTagWireType(tag) != Format::WIRETYPE_LENGTH_DELIMITED) {
      if (!Format::SkipField(&input, tag)) break;
      continue;
    }
    if (!input.ReadVarint32(&size)) break;
    const std::string_view body = bytes.substr(input.CurrentPosition(), size);
    const auto* field = type.FindFieldByNumber(Format::GetTagFieldNumber(tag));
    if (field != nullptr && field->message_type() != nullptr) {
      growth += 128 + GrowthInParsing(body, *field->message_type());
    } else if (field != nullptr && field->is_packable()) {
      growth += 16 * std::ssize(body);
    }
    if (!input.Skip(static_cast<int>(size))) break;
  }
  return growth;
}

}  // namespace offloadd
