#include "client/ctl/model_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "proto/limits.h"
#include "storage/io/files.h"

namespace offloadd {
namespace {

// How a decoder differs from Llama's. Biases are left out, as a thousandth of the count at most.
struct Family {
  std::string_view type;
  int norms = 2;          // In each layer.
  bool is_gemma = false;  // Its head is tied by default, and its defaults for attention differ.
};
constexpr Family kFamilies[] = {{"gemma", 2, true}, {"gemma2", 4, true}, {"gemma3_text", 4, true},
                                {"llama"},          {"mistral"},         {"mixtral"},
                                {"phi3"},           {"qwen2"},           {"qwen3"},
                                {"qwen3_moe"}};

// Sums in doubles, so that no config can overflow them.
struct Tally {
  void Add(double copies, double elements) {
    parameters += copies * elements;
    tensors += copies;
    if (copies > 0) largest = std::max(largest, elements);
  }
  double parameters = 0, tensors = 0, largest = 0;
};

Tally CountDecoder(const nlohmann::json& config, const Family& family) {
  const auto given = [&](const char* key, double fallback) {
    return config.contains(key) && !config[key].is_null() ? config[key].get<double>() : fallback;
  };
  const auto needed = [&](const char* key) { return config.at(key).get<double>(); };
  const double width = needed("hidden_size"), layers = needed("num_hidden_layers");
  const double heads = needed("num_attention_heads");
  const double head = family.is_gemma ? needed("head_dim") : given("head_dim", width / heads);
  const double key_heads =
      family.type == "llama" ? given("num_key_value_heads", heads) : needed("num_key_value_heads");
  Tally tally;
  tally.Add(config.value("tie_word_embeddings", family.is_gemma) ? 1 : 2,
            needed("vocab_size") * width);
  tally.Add(layers * family.norms + 1, width);
  tally.Add(2 * layers, width * heads * head);
  tally.Add(2 * layers, width * key_heads * head);

  const double experts = given("num_experts", given("num_local_experts", 0));
  const double dense_layers =
      static_cast<double>(config.value("mlp_only_layers", nlohmann::json::array()).size());
  const double routed =
      experts > 0 ? std::floor(layers / given("decoder_sparse_step", 1)) - dense_layers : 0;
  const double inner = needed("intermediate_size");
  tally.Add(3 * (layers - routed), width * inner);
  // transformers joins all of a layer's experts into two tensors.
  const double matrices = experts * width * given("moe_intermediate_size", inner);
  for (const double elements : {2 * matrices, matrices, experts * width})
    tally.Add(routed, elements);
  return tally;
}

}  // namespace

StatusOr<ModelSize> SizeOfModelConfig(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, 16 << 20));
  const auto config = nlohmann::json::parse(text);
  const std::string type = config.value("model_type", "");
  if (type.empty()) {
    return Invalid(Quoted(path), " has no model_type. Give a DeepSpeed config with --config");
  }
  const Family* family = std::ranges::find(kFamilies, type, &Family::type);
  if (family == std::end(kFamilies)) {
    const auto name = [](std::string* out, const Family& each) { out->append(each.type); };
    return Invalid("a config.json is enough only for ", absl::StrJoin(kFamilies, ", ", name),
                   ". For ", Quoted(type), ", give its safetensors files, or a size such as 7B");
  }
  const Tally tally = CountDecoder(config, *family);
  const auto is_possible = [](double count) { return count >= 1 && count <= kMaxElements; };
  if (!std::ranges::all_of(std::array{tally.parameters, tally.tensors, tally.largest}, is_possible))
    return Invalid(Quoted(path), " has impossible sizes");
  return ModelSize{std::llround(tally.parameters), std::llround(tally.tensors),
                   std::llround(tally.largest)};
}

}  // namespace offloadd
