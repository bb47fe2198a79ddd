// The calls of llama.cpp that pass structures by value, whose layout only its own header knows.

#include <llama.h>

struct llama_model *shim_model(const char *path, bool blas) {
    ggml_backend_load_all();
    llama_backend_init();
    ggml_backend_reg_t backend = ggml_backend_reg_by_name("BLAS");
    if (backend && !blas) ggml_backend_unload(backend);
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    return llama_model_load_from_file(path, params);
}

struct llama_context *shim_context(struct llama_model *model, int tokens, int sequences, int ubatch, int threads,
                                   bool flash_attention) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens;
    params.n_ubatch = ubatch;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.kv_unified = true;
    return llama_init_from_model(model, params);
}

// `entries` holds four numbers a token: its id, its position, its sequence, and whether its logits are wanted.
int shim_decode(struct llama_context *context, const int *entries, int count) {
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++, entries += 4) {
        batch.token[i] = entries[0];
        batch.pos[i] = entries[1];
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = entries[2];
        batch.logits[i] = entries[3];
    }
    batch.n_tokens = count;
    int status = llama_decode(context, batch);
    llama_batch_free(batch);
    return status;
}
