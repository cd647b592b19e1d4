// The two things that make.py asks of libllama:
//   oracle quantize IN OUT FILE_TYPE
//   oracle logits MODEL ADAPTER|- OUT ID...
#include <cstdio>
#include <cstdlib>
#include <string>

#include "llama.h"

int main(int count, char ** args) {
    llama_backend_init();
    if (std::string(args[1]) == "quantize") {
        auto options = llama_model_quantize_default_params();
        options.ftype = (llama_ftype) atoi(args[4]);
        options.pure = options.allow_requantize = true;
        options.nthread = 1;
        return llama_model_quantize(args[2], args[3], &options);
    }
    auto * model = llama_model_load_from_file(args[2], llama_model_default_params());
    if (!model) return 1;
    auto options = llama_context_default_params();
    options.n_ctx = 256;
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    auto * context = llama_init_from_model(model, options);
    if (!context) return 1;
    if (std::string(args[3]) != "-") {
        auto * adapter = llama_adapter_lora_init(model, args[3]);
        float scale = 1;
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
    }
    const int tokens = count - 5;
    auto batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; i++) {
        batch.token[i] = atoi(args[5 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }
    if (llama_decode(context, batch)) return 1;
    FILE * out = fopen(args[4], "wb");
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < tokens; i++) {
        fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, out);
    }
    return fclose(out);
}
