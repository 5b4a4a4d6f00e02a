/* GPT-2: learnt positions, LayerNorm, a GELU block with no gate, and weights that are stored transposed. */
#include "builtin.h"

#include <math.h>

static ag_val layer_norm(ag_builder *b, const char *name) {
    return ag_layer_norm(b, name, ag_input(b, "x"), ag_config_number(b, "rms_norm_eps", 0));
}

/* As in the paper, a layer that writes to the residual stream starts smaller in a deeper model. */
static void declare_conv1d(ag_builder *b, const char *name, size_t out, size_t in, int writes_stream) {
    ag_linear_options linear = {sizeof linear, .has_bias = 1, .is_stored_transposed = 1};
    if (writes_stream)
        linear.init_std = ag_config_number(b, "initializer_range", 0) /
                          sqrt(2 * (double)ag_config_size(b, "num_hidden_layers"));
    ag_declare_linear_with(b, name, out, in, &linear);
}

static void declare_embedding(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "transformer.wte", ag_config_size(b, "vocab_size"), dim, 0);
    ag_declare_linear(b, "transformer.wpe", ag_config_size(b, "max_position_embeddings"), dim, 0);
}

static void embedding(ag_builder *b) {
    ag_val tokens = ag_embed(b, "transformer.wte");
    ag_output(b, "y", ag_add(b, tokens, ag_embed_positions(b, "transformer.wpe")));
}

static void declare_attention(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_layer_norm(b, "ln_1", dim);
    declare_conv1d(b, "attn.c_attn", 3 * dim, dim, 0);
    declare_conv1d(b, "attn.c_proj", dim, dim, 1);
}

static void attention(ag_builder *b) {
    size_t               dim     = ag_config_size(b, "hidden_size");
    ag_attention_options options = {sizeof options, .n_heads = ag_config_size(b, "num_attention_heads"),
                                    .scale = 1};
    if (ag_config_flag(b, "scale_attn_weights")) options.scale /= sqrt((double)ag_config_size(b, "head_dim"));
    if (ag_config_flag(b, "scale_attn_by_inverse_layer_idx"))
        options.scale /= (double)(ag_builder_layer(b) + 1);

    ag_val qkv = ag_linear(b, "attn.c_attn", layer_norm(b, "ln_1"));
    ag_val q   = ag_slice(b, qkv, 1, 0, dim);
    ag_val k   = ag_slice(b, qkv, 1, dim, dim);
    ag_val v   = ag_slice(b, qkv, 1, 2 * dim, dim);
    ag_output(b, "y", ag_linear(b, "attn.c_proj", ag_attention_with(b, q, k, v, &options)));
}

static void declare_ffn(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    ag_declare_layer_norm(b, "ln_2", dim);
    declare_conv1d(b, "mlp.c_fc", hidden, dim, 0);
    declare_conv1d(b, "mlp.c_proj", dim, hidden, 1);
}

static void ffn(ag_builder *b) {
    ag_val h = ag_linear(b, "mlp.c_fc", layer_norm(b, "ln_2"));
    ag_output(b, "y", ag_linear(b, "mlp.c_proj", ag_activation(b, ag_config_string(b, "hidden_act", ""), h)));
}

static const char *head_name(ag_builder *b) {
    return ag_config_flag(b, "tie_word_embeddings") ? "transformer.wte" : "lm_head";
}

static void declare_head(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_layer_norm(b, "transformer.ln_f", dim);
    ag_declare_linear(b, head_name(b), ag_config_size(b, "vocab_size"), dim, 0);
}

static void head(ag_builder *b) {
    ag_output(b, "logits", ag_linear(b, head_name(b), layer_norm(b, "transformer.ln_f")));
}

static void configure(ag_builder *b) {
    ag_activation(b, ag_config_string(b, "hidden_act", ""), ag_scalar(b, 0)); /* refuses an unknown one */
    if (ag_config_flag(b, "add_cross_attention"))
        ag_builder_fail(b, AG_ERR_UNSUPPORTED, "\"add_cross_attention\" is not supported");
    if (!ag_config_has(b, "intermediate_size"))
        ag_config_set_number(b, "intermediate_size", 4 * (double)ag_config_size(b, "hidden_size"));
}

static const ag_node_type EMBEDDING = {sizeof(ag_node_type), .declare = declare_embedding,
                                       .forward = embedding};
static const ag_node_type ATTENTION = {sizeof(ag_node_type), .declare = declare_attention,
                                       .forward = attention};
static const ag_node_type FFN       = {sizeof(ag_node_type), .declare = declare_ffn, .forward = ffn};
static const ag_node_type HEAD      = {sizeof(ag_node_type), .declare = declare_head, .forward = head};

const ag_family ag__gpt2_family = {
    .size            = sizeof(ag_family),
    .model_type      = "gpt2",
    .architecture    = "GPT2LMHeadModel",
    .keys            = "{\"max_position_embeddings\": 1024, \"rms_norm_eps\": 1e-05,"
                       " \"hidden_act\": \"gelu_new\", \"tie_word_embeddings\": true,"
                       " \"scale_attn_weights\": true, \"scale_attn_by_inverse_layer_idx\": null,"
                       " \"add_cross_attention\": null, \"reorder_and_upcast_attn\": null, \"n_ctx\": null,"
                       " \"resid_pdrop\": null, \"embd_pdrop\": null, \"attn_pdrop\": null}",
    .renamed_keys    = "{\"hidden_size\": \"n_embd\", \"intermediate_size\": \"n_inner\","
                       " \"num_hidden_layers\": \"n_layer\", \"num_attention_heads\": \"n_head\","
                       " \"max_position_embeddings\": \"n_positions\","
                       " \"rms_norm_eps\": \"layer_norm_epsilon\", \"hidden_act\": \"activation_function\","
                       " \"head_dim\": null, \"num_key_value_heads\": null}",
    .configure       = configure,
    .flags           = AG_FAMILY_WHOLE_HEADS | AG_FAMILY_LEARNED_POSITIONS,
    .embedding       = &EMBEDDING,
    .attention       = &ATTENTION,
    .ffn             = &FFN,
    .head            = &HEAD,
    .layer_prefix    = "transformer.h.",
    .embedding_name  = "transformer.wte",
    .optional_prefix = "transformer.",
    .ignored_tensors = ".attn.bias,.attn.masked_bias",
    .gguf            = "{\"architecture\": \"gpt2\", \"requires\": {\"hidden_act\": [\"gelu_new\","
                       " \"gelu_pytorch_tanh\"], \"scale_attn_weights\": [true],"
                       " \"scale_attn_by_inverse_layer_idx\": [false]},"
                       " \"metadata\": {\"attention.layer_norm_epsilon\": \"rms_norm_eps\"},"
                       " \"tensors\": {\"transformer.wte\": \"token_embd\","
                       " \"transformer.wpe\": \"position_embd\", \"transformer.ln_f\": \"output_norm\","
                       " \"ln_1\": \"attn_norm\", \"attn.c_attn\": \"attn_qkv\","
                       " \"attn.c_proj\": \"attn_output\", \"ln_2\": \"ffn_norm\","
                       " \"mlp.c_fc\": \"ffn_up\", \"mlp.c_proj\": \"ffn_down\"},"
                       " \"biases\": [\"output_norm\", \"attn_norm\", \"attn_qkv\", \"attn_output\","
                       " \"ffn_norm\", \"ffn_up\", \"ffn_down\"]}",
};
