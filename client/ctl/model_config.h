// Counts the parameters of a language model from transformers' config.json alone.
#ifndef CLIENT_CTL_MODEL_CONFIG_H_
#define CLIENT_CTL_MODEL_CONFIG_H_

#include <string>

#include "client/ctl/model_size.h"

namespace offloadd {

// Refuses an architecture whose layers it does not know. A file that is not JSON throws.
StatusOr<ModelSize> SizeOfModelConfig(const std::string& path);

}  // namespace offloadd

#endif  // CLIENT_CTL_MODEL_CONFIG_H_
